# Words for what a part of a picture may show. They were written for pcx, under its MIT licence.
# People are named without any personal trait.
people: >
  person, person's face, hand, arm, legs, hair, crowd, group of people
scene: >
  sky, clouds, sunset, night sky, horizon, fog, water, sea, waves, lake, river, pond, underwater,
  waterfall, beach, sand, desert, rocks, gravel, cliff, mountains, hills, snow, ice, soil, mud,
  ground, grass, lawn, meadow, field, dry grass, hay, reeds, moss, leaves, fallen leaves, foliage,
  bushes, branches, twigs, trees, tree trunk, tree bark, forest, palm trees, garden, road, street,
  pavement, car park, railway track, runway, city, buildings, wall, brick wall, fence, railing,
  floor, wooden floor, tiled floor, carpet, ceiling, room, kitchen, bathroom, office, workshop, shop,
  stage, stadium, sports field, table top, blanket, curtain, cage, shadow, blurred background,
  white background, black background, plain background
artifact: >
  text, watermark, logo, caption, date stamp, handwriting, Chinese characters, numbers, barcode,
  black border, white border, picture frame, scale bar, arrow, sticker, chequerboard pattern,
  image noise, pixelation, lens flare, glare
part: >
  animal's head, animal's face, eye, nose, snout, mouth, teeth, tongue, ear, whiskers, neck, chest,
  belly, back, leg, paws, claws, hooves, tail, horns, antlers, tusks, mane, fur, bird's head, beak,
  wing, feathers, tail feathers, bird's legs, crest, fish's head, fish's body, fin, fish scales,
  shell, antennae, tentacles, petals, stem, seeds, peel, wheel, tyre, windscreen, headlights,
  bumper, radiator grille, number plate, truck cab, engine, exhaust pipe, handlebar, saddle,
  propeller, aircraft wing, cockpit, hull, mast, sail, deck, roof, tower, spire, dome, arch, columns,
  window, stained glass, door, stairs, chimney, balcony, facade, cross, handle, blade, chain, lid,
  spout, nozzle, hose, tubes, pipes, valves, cable, ropes, strings, buttons, knobs, dial, keys,
  screen, control panel, lens, antenna, gears, screws, spring, canopy, sleeve, collar, pocket, zip,
  laces, sole, heel, strap, buckle
material: >
  wood, metal, brass, gold, chrome, rust, glass, plastic, rubber, stone, marble, concrete, bricks,
  tiles, ceramic, paper, cardboard, fabric, denim, leather, wool, knitting, lace, wicker, mesh, net,
  skin, smoke, fire, foam, bubbles, stripes, spots, dots, dimples, grid, zigzag, spiral, swirls,
  cracks, wrinkles, honeycomb, camouflage, floral pattern, tartan
colour: >
  red colour, orange colour, yellow colour, green colour, blue colour, purple colour, pink colour,
  brown colour, grey colour, black colour, white colour, bright colours
thing: >
  dog, cat, horse, cow, sheep, goat, pig, deer, rabbit, squirrel, mouse, fox, wolf, bear, lion, tiger,
  leopard, elephant, giraffe, zebra, camel, monkey, kangaroo, bat, seal, whale, dolphin, shark, fish,
  crab, lobster, jellyfish, starfish, coral, snail, worm, frog, lizard, snake, turtle, crocodile,
  bird, duck, swan, gull, eagle, owl, parrot, chicken, penguin, nest, egg, insect, butterfly, bee,
  beetle, spider, flower, potted plant, cactus, mushroom, logs, tree stump, fruit, apple, orange,
  banana, lemon, berries, grapes, vegetables, tomato, carrot, broccoli, corn, pumpkin, salad, bread,
  cake, pizza, burger, sandwich, pasta, rice, soup, meat, cheese, ice cream, sweets, coffee, wine,
  car, van, truck, bus, tractor, trailer, digger, crane, fire engine, train, tram, bicycle,
  motorcycle, aeroplane, helicopter, rocket, balloon, parachute, kite, boat, ship, canoe, house, barn,
  church, castle, temple, skyscraper, lighthouse, bridge, statue, fountain, gravestone, tent, pole,
  street lamp, traffic light, sign, flag, fuel pump, bin, barrel, bucket, box, basket, ladder, bench,
  chair, sofa, bed, cushion, table, desk, shelves, cupboard, mirror, lamp, candle, clock, vase,
  painting, sink, toilet, bath, stove, fridge, washing machine, plate, bowl, cup, bottle, jar, can,
  pot, pan, kettle, knife, fork, spoon, book, newspaper, sheet music, map, pen, scissors, coin,
  computer, laptop, keyboard, phone, television, remote control, camera, loudspeaker, radio,
  stereo, cassette, record player, headphones, microphone, circuit board, machine, robot, hammer,
  saw, chainsaw, drill, axe, shovel, broom, gun, fishing rod, fishing net, bird feeder, guitar,
  violin, piano, drum, trumpet, brass horn, saxophone, flute, music stand, ball, football,
  tennis ball, golf ball, golf club, golf tee, racket, skis, skateboard, surfboard, toy, doll,
  teddy bear, hat, helmet, glasses, mask, shirt, T-shirt, jumper, jacket, coat, suit, uniform, dress,
  trousers, shoe, boot, sandal, gloves, scarf, tie, bag, backpack, suitcase, umbrella, watch,
  jewellery, pet collar, leash, pills, syringe, X-ray, cells
