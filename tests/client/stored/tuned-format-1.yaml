format: 1
name: stored
templates:
  - a photo of a {}
classes:
  cat:
    - cat
    - kitten
  no: no sign
  '010': '010'
class_templates:
  '010':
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
tiles: 2x3
fitted_on: 00000000000000000000000000000000 ffffffffffffffffffffffffffffffff
learned:
  model: some/model
  weights: abababababababababababababababab
  checksum: 1c8e9cc57c2b6a9b
  arrays: halkaW1lbnNpb24Ep2NsYXNzZXOSo2NhdKJub6d2ZWN0b3JzxCAAAAAAAAAAPgAAgD4AAMA+AAAAPwAAID8AAEA/AABgP6ZiaWFzZXPECAAAgD8AAJA/rWJveF9yZWdyZXNzb3LEUAAAoD8AALA/AADAPwAA0D8AAOA/AADwPwAAAEAAAAhAAAAQQAAAGEAAACBAAAAoQAAAMEAAADhAAABAQAAASEAAAFBAAABYQAAAYEAAAGhA
