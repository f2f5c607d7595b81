# Words for what a part of a picture may show. They were written for pcx, under its MIT licence.
# Things and their parts are listed by kind. What is of another kind than a class is its context.
# Words after a slash are matched too, but the first is the name. So people get no personal trait,
# and a bird that merely resembles a duck is called a bird.
people:
  things: person/man/woman/child/worker/person wearing a jacket/person's face/hair, group of people/crowd
  parts: face/man's face/woman's face, hand, arm
animal:
  things: >
    dog, cat/leopard/tiger, horse, cow, sheep, goat, pig, deer, rabbit, squirrel, mouse, fox, wolf, bear, lion,
    elephant, giraffe, zebra, camel, monkey, kangaroo, bat, seal, whale,
    fish/shark, crab, lobster, jellyfish, starfish, snail, worm, frog, lizard, snake, turtle,
    crocodile, bird/duck/swan/gull/eagle/owl/parrot/chicken/penguin, insect/bee/beetle,
    butterfly, spider
  parts: >
    animal's head/animal's face, eye, snout/nose, mouth/tongue, teeth, ear, whiskers, neck, chest,
    belly, animal's legs, paws, claws, hooves, tail, antlers, tusks, mane, fur, bird's head, beak, wing,
    feathers, tail feathers, bird's legs, fish's head, fish's body, fin, fish scales, shell, tentacles
plant:
  things: flower, potted plant, cactus, mushroom, coral, logs, tree stump
  parts: petals, stem, seeds, leaf
food:
  things: >
    fruit, apple, orange, banana, lemon, berries, grapes, vegetables, tomato, carrot, broccoli, corn,
    pumpkin, salad, bread, cake, pizza, burger, sandwich, pasta, rice, soup, meat, cheese, egg,
    ice cream, sweets, coffee, wine
  parts: peel, crust, sauce, icing
vehicle:
  things: >
    car, van, truck, bus, tractor, trailer, digger, fire engine, train, tram, bicycle, motorcycle,
    aeroplane, helicopter, rocket, balloon, parachute, kite, boat, ship, canoe
  parts: >
    wheel/tyre, windscreen, headlights, bumper, radiator grille, number plate, truck cab, engine,
    exhaust pipe, handlebar, saddle, propeller, aircraft wing, cockpit, hull, mast, sail, deck, ropes
building:
  things: >
    house, barn, church, castle, temple, skyscraper, lighthouse, bridge, statue, fountain, gravestone,
    tent, buildings
  parts: >
    roof, tower, spire, dome, arch, columns, window, stained glass, door, stairs, chimney, balcony,
    facade, cross, ceiling
street furniture:
  things: pole, street lamp, traffic light, sign, flag, bin, bench, ladder, bird feeder
furniture:
  things: >
    chair, sofa, bed, cushion, table, desk, shelves, cupboard, mirror, lamp, painting, sink, toilet,
    bath
  parts: drawer, backrest, table legs
household:
  things: >
    plate, bowl, cup, bottle, jar, can, pot, pan, kettle, knife, fork, spoon, vase, candle, barrel,
    bucket, box, basket, book, newspaper, sheet music, map, pen, coin, toy, doll, teddy bear, pills
  parts: handle, lid, spout, label
machine:
  things: >
    computer, laptop, keyboard, phone, television, remote control, camera, loudspeaker, radio, stereo,
    cassette, record player, headphones, microphone, clock, circuit board, machine, robot, stove,
    fridge, washing machine, fuel pump, hammer, saw, chainsaw, drill, axe, shovel, broom, scissors, gun
  parts: >
    blade, chain, nozzle, hose, cable, buttons, knobs, dial, screen, control panel, lens, antenna,
    gears, screws
instrument:
  things: guitar, violin, piano, drum, trumpet, brass horn, saxophone, flute
  parts: strings, piano keys, valves, brass tubes
sport:
  things: >
    ball, football, tennis ball, golf ball, golf club, racket, skis, skateboard, surfboard,
    fishing rod, fishing net
clothing:
  things: >
    hat, helmet, glasses, mask, shirt, T-shirt, jumper, jacket, coat, suit, dress, trousers, shoe,
    boot, sandal, gloves, scarf, tie, bag, backpack, suitcase, umbrella, watch, jewellery
  parts: sleeve, collar, pocket, zip, laces, sole, heel, strap, buckle
medical:
  things: X-ray, brain scan, ultrasound image, retina, cells, skin lesion, syringe
  parts: ribs, bone, blood vessels, tissue
scene:
  things: >
    sky/clouds/blue sky, sunset, night sky, fog, water, sea/waves, lake/pond, river, underwater,
    waterfall, beach, sand, desert, rocks, gravel, cliff, mountains, hills, snow, ice, ground/soil/mud,
    grass/lawn/meadow, field, dry grass/hay, reeds, moss, foliage/leaves/bushes, fallen leaves,
    branches/twigs, trees, tree trunk/tree bark, forest, palm trees, garden, nest, road, street,
    pavement, car park, railway track, runway, city, wall, brick wall, fence, railing, floor,
    wooden floor, tiled floor, carpet, room, kitchen, bathroom, office, workshop, shop, stage,
    stadium, sports field, table top, blanket, curtain, cage, shadow, blurred background,
    white background, black background, plain background
artifact:
  things: >
    text/caption/lettering, watermark, logo, date stamp, handwriting, Chinese characters, numbers,
    barcode, black border, white border, picture frame, ruler/scale bar, arrow, sticker,
    chequerboard pattern, image noise, pixelation, glare/lens flare
surface:  # these may belong to anything
  parts: >
    wood, metal, brass, chrome, rust, glass, plastic, rubber, stone, marble, concrete, bricks, tiles,
    ceramic, paper, cardboard, fabric, denim, leather, wool, lace, wicker, mesh, skin, smoke, fire,
    foam, bubbles, stripes, spots, dimples, grid, zigzag, spiral, cracks, wrinkles, camouflage,
    floral pattern, tartan, red colour, orange colour, yellow colour, green colour, blue colour,
    purple colour, pink colour, brown colour, grey colour, black colour, white colour
