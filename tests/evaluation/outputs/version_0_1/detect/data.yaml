train: images
val: images
nc: 1
names:
  - cat
