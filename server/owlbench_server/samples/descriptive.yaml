# A first try at better prompts: say more exactly what some of the classes look like.
name: descriptive
templates: ["a photo of a {}"]
classes:                               # a class left out is prompted by its own name
  person: [person, man, woman]         # synonyms: the best score counts
  cup: [cup, coffee cup]
  saucer: [saucer, small plate]
  spoon: [spoon, teaspoon]
  glasses: pair of eyeglasses
  helmet: [helmet, space helmet]
  camera: [camera, video camera]
  clock: wall clock
  coin: [coin, ancient coin]
  rocket: [rocket, space shuttle]
background: [tower]                    # never reported; keeps masts from being called rockets
