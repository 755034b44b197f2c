format: 1
name: mine
templates:
  - a photo of a {}
classes:
  cat: cat
threshold: 0.1
class_thresholds: {}
top_k: 300
nms: 0.7
nms_mode: class
soft_sigma: 0.5
one_label: false
tiles: "1x1"
fitted_on: "234870faf59085943b8d51612903b359 346b6fab39fe09c670bf478b434d1f6f 7c6fbfc04477f5f995afdd6bf416783d a537012740dcf02112870b63a4fe448f b440bf381417898a4a89e4f67c423d38 e76d72da28a288fff6e0ac1812b2b890"
