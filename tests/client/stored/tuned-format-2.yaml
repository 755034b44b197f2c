format: 2
name: stored
second_stage:
  classes:
    - "no"
    - ''
    - cat
  settings:
    candidate_count: 64
    box_share: 0.5
    quality_share: 0.25
    class_share: 1.0
  checksum: "45b93fc7ec6d76a8"
templates:
  - a photo of a {}
classes:
  cat:
    - cat
    - kitten
  "no": no sign
  "010": "010"
class_templates:
  "010":
    - the number {}
background:
  - wall
threshold: 0.1
class_thresholds:
  cat: 0.25
top_k: 300
nms: none
nms_mode: class
soft_sigma: 0.5
one_label: false
tiles: "2x3"
fitted_on: "00000000000000000000000000000000 ffffffffffffffffffffffffffffffff"
learned:
  model: some/model
  weights: abababababababababababababababab
  checksum: "1c8e9cc57c2b6a9b"
  arrays: halkaW1lbnNpb24Ep2NsYXNzZXOSo2NhdKJub6d2ZWN0b3JzxCAAAAAAAAAAPgAAgD4AAMA+AAAAPwAAID8AAEA/AABgP6ZiaWFzZXPECAAAgD8AAJA/rWJveF9yZWdyZXNzb3LEUAAAoD8AALA/AADAPwAA0D8AAOA/AADwPwAAAEAAAAhAAAAQQAAAGEAAACBAAAAoQAAAMEAAADhAAABAQAAASEAAAFBAAABYQAAAYEAAAGhA
second_stage_weights: AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vMDEyMzQ1Njc4OTo7PD0+P0BBQkNERUZHSElKS0xNTk9QUVJTVFVWV1hZWltcXV5fYGFiY2RlZmdoaWprbG1ub3BxcnN0dXZ3eHl6e3x9fn+AgYKDhIWGh4iJiouMjY6PkJGSk5SVlpeYmZqbnJ2en6ChoqOkpaanqKmqq6ytrq+wsbKztLW2t7i5uru8vb6/wMHCw8TFxsfIycrLzM3Oz9DR0tPU1dbX2Nna29zd3t/g4eLj5OXm5+jp6uvs7e7v8PHy8/T19vf4+fr7/P3+/w==
