# Layers, the later winning: the preset's recipe for the kind of data (srouda_core/config/recipes/), the values here,
# the row, then `--set KEY=VALUE`. A null means the recipe's value.

# What `dvc repro` runs: every row, on every task, with every seed.
grid:
  tasks:  # a source or target is a named domain, a folder or a list file; `source` may list several
    # `target_test`, and an earlier model as `start`, are optional
    - {name: mnist5k-optdigits, source: mnist5k, target: optdigits}
  seeds: [0]
  teachers: [mdd]  # those that the rows name; each is trained once, and shared
  rows:
    - {name: undefended, teacher: mdd, student: undefended}
    - {name: srouda, teacher: mdd, student: srouda}
    # - {name: no-meta, teacher: mdd, student: no-meta}
    # - {name: no-rma, teacher: no-rma, student: srouda}
    # - {name: no-pretraining, teacher: untrained, student: srouda}
folders: {}  # where tasks name paths: the folders that DVC watches, such as {mine: photos}

preset: fast  # fast, the best recipe we know, or paper
norm: linf  # or l2, with an eps such as 0.5
eps: 8/255  # the budget of training, in pixel values of [0, 1]
effort: 1  # multiplies the recipe's steps
precision: auto  # auto (bf16 where the hardware has it), bf16 or fp32

data:
  kind: null  # whose recipe: digits (a small network), thumbnails or photos (pretrained ones); null measures
  size: null  # images are resized to this side, and attacked at it
  protocol: inductive  # transductive trains on the whole target, without labels, and tests on all of it

evaluate:
  attacks: [pgd20]  # fgsm, pgd10, pgd20 or any pgdN, cw, apgd-short, apgd, square-short, square, autoattack
  norm: null  # null is the training norm
  eps: null  # null is the training budget
  step: 0.25  # of PGD and CW, as a share of eps
  restarts: 1
  limit: null  # evaluate a seeded sample of this many images
  certify: null  # also give certified accuracy; null does for a model that trained for it
  domain: target  # or source, for its held-out images
  sample: null  # images for the checks and the curves

# ---- The other settings

model:  # the student
  backbone: null  # convnet, boxnet, dtn, lenet, resnet18, resnet50, wide_resnet50_2, dinov2 (small), dinov2-base or any timm name
  resolution: null  # the model averages its input down to this side; a pretrained one also enlarges it
  mirror: null  # answer with the mean over each image and its mirror image
  weights: pretrained  # pretrained (where the backbone has such), none or a file

pretrain:  # the teacher
  method: mdd  # mdd, dan, dann, jan, cdan or erm
  measure: null  # choose the recipe and the augmentation by measurements on the data: see docs/choices.md
  backbone: null  # `same` is the student's
  weights: pretrained  # of a backbone of its own
  resolution: null  # the side that such a backbone sees
  frozen: null  # compute the backbone's features once, and train the head alone
  bottleneck: null  # width of the layer before the classes; 0 for none
  steps: null  # a number here is taken as given; the recipe's is scaled by effort, and by the next two
  usual_images: null  # outside this range of target sizes, steps follow the square root of the size
  gpu_effort: null  # multiplies the steps on a GPU
  batch: null  # from each domain
  optimiser: null  # adamw, adam, sgd (Nesterov) or muon (with AdamW for all but the backbone's matrices)
  lr: null
  backbone_lr: null  # the backbone's share of lr
  weight_decay: null
  schedule: null  # one-cycle, inverse or constant
  layer_decay: null  # the share by which the rate falls with each twelfth of the backbone, from the top down
  clip: null  # the gradient's largest norm, up to 1; 0 for no limit
  alignment: null  # multiplies the method's published weight
  balance: null  # 1 draws the source's classes equally often, 0 as they come
  debias: null  # how fast the teacher's own labels are biased against a cluster that locks to a wrong class; 0 for never
  target_augment: null  # the share of `augment` that masked target images get
  rma: 0.25  # share of patches that random masked augmentation blacks out
  rma_patch: null  # their side, in pixels
  consistency: null  # weight of the teacher's own labels on masked images
  confidence: null  # what such a label needs to count
  neighbours: null  # with `frozen`: in their place, labels of a source-only head, spread over this many nearest images
  augment:  # the most of each change
    rotate: null  # degrees
    zoom: null  # logarithm of the factor
    stretch: null  # the same, for the width alone
    shear: null
    shift: null  # share of half the side
    warp: null  # spread of a smooth distortion
    stroke: null  # thickness, blur and contrast of grey images
    colour: null  # brightness, contrast and saturation
    flip: null
    invert: null  # the share of source images that are inverted
    light: null  # that get another lighting
    texture: null  # that get a random convolution, colours and a textured ground

self_train:  # the student
  method: srouda  # srouda, uda, source-at, at-uda, uda-at, rfa, dial, artuda, dart, tarot or certified
  backbone: null  # for a method that needs one of its own, in place of `model`'s
  steps: null
  usual_images: null
  gpu_effort: null
  batch: null
  source_batch: 16  # source images for a meta step
  borrow: null  # source images fill up to this share of a batch, as far as the target falls short of usual_images, in runs of 25 passes or more
  optimiser: null
  lr: null
  backbone_lr: null
  weight_decay: null
  schedule: null
  layer_decay: null
  clip: null
  rehearse: null  # and at least this share, with more for classes that the target seldom shows
  attack_steps: null  # of the training attack; raised during the run if the model learns to beat it alone
  random_start: null
  eps_margin: null  # added to eps for the training attack, which it at most triples
  eps_warmup: null  # share of the steps over which eps rises from 0
  dead_zone: null  # the student reads pixels within this many eps of black, or of white, as one value; at most 0.25 each
  soft_labels: null
  strangers: null  # find target images of no known class, and learn to be unsure of them
  calibrate: null  # hold back a sixteenth of the target, to calibrate confidence and choose where to decline
  distil: null  # weight of the pull towards a frozen teacher's features
  meta: null  # exact, scalar or none
  meta_every: null  # steps
  meta_weight: null
  anchor: null  # hold the teacher to its first predictions
  teacher_lr: null
  robust_weights: null  # a file for rfa and tarot; null trains one with source-at
  options: {}  # the loss weights of a method, such as {alpha: 0.2} for tarot
  snapshots: 4  # kept for the curves in the report
  augment: {rotate: null, zoom: null, stretch: null, shear: null, shift: null, warp: null, stroke: null, colour: null, flip: null}

recipes: {}  # changes to the recipe files, such as {fast: {photos: {self_train: {steps: 1200}}}}
dial: {}  # domain generalisation runs, each with its flags, such as {erm: {te_d: [0, 1], trainer: dial}}
dial_flags:  # the defaults of the `dial` command, whose --help explains them
  {task: mnistcolor10, te_d: [0], tr_d: null, model: erm, trainer: basic, nname: conv_bn_pool_2, nname_dom: conv_bn_pool_2,
   gamma_y: 7e5, gamma_d: 1e5, gamma_reg: null, lr: 1e-4, epos: 10, bs: 100, seed: 0,
   dial_steps_perturb: 3, dial_noise_scale: 0.001, dial_lr: 0.003, dial_epsilon: 0.031}

# ---- Ablations

# What rows choose from. A teacher may change `pretrain` and `model`; a student `self_train`, `model` and `eps`.
# Either may have an `effort`, which further multiplies the steps of its own stage.
teachers:
  mdd: {}
  no-rma: {pretrain: {rma: 0}}
  untrained: {pretrain: {steps: 0}}
  poor: {effort: 0.05}
  fifth: {effort: 0.2}
  half: {effort: 0.5}
  triple: {effort: 3}
  no-consistency: {pretrain: {consistency: 0}}
  no-alignment: {pretrain: {alignment: 0}}
  no-augmentation: {pretrain: {augment: {rotate: 0, zoom: 0, stretch: 0, shear: 0, shift: 0, warp: 0, stroke: 0}}}
  no-neighbours: {pretrain: {neighbours: 0}}
  resnet50: {pretrain: {backbone: resnet50}}
  dinov2-small: {pretrain: {backbone: dinov2}}
  erm: {pretrain: {method: erm}}
  dan: {pretrain: {method: dan}}
  dann: {pretrain: {method: dann}}
  jan: {pretrain: {method: jan}}
  cdan: {pretrain: {method: cdan}}

students:
  srouda: {}
  undefended: {self_train: {method: uda}}
  no-meta: {self_train: {meta: none}}
  scalar-meta: {self_train: {meta: scalar}}
  exact-meta: {self_train: {meta: exact}}
  adamw: {self_train: {optimiser: adamw, backbone_lr: 0.33}}
  no-distillation: {self_train: {distil: 0}}
  no-borrowing: {self_train: {borrow: 0}}
  no-mirror: {model: {mirror: false}}
  no-dead-zone: {self_train: {dead_zone: 0}}
  source-at: {self_train: {method: source-at}}
  at-uda: {self_train: {method: at-uda}}
  uda-at: {self_train: {method: uda-at}}
  rfa: {self_train: {method: rfa}}
  dial: {self_train: {method: dial}}
  artuda: {self_train: {method: artuda}}
  dart: {self_train: {method: dart}}
  tarot: {self_train: {method: tarot}}
  certified: {self_train: {method: certified}}
  # The rivals' steps cost more, so in SRoUDA's time they take fewer.
  dial-timed: {self_train: {method: dial}, effort: 0.8}
  artuda-timed: {self_train: {method: artuda}, effort: 0.55}
  dart-timed: {self_train: {method: dart}, effort: 0.7}
  tarot-timed: {self_train: {method: tarot}, effort: 0.45}
  wide-eps: {eps: 0.3}
  twentieth: {effort: 0.05}
  fifth: {effort: 0.2}
  half: {effort: 0.5}
  triple: {effort: 3}

# Ready grids. Run one with: dvc exp run -S 'grid=${tables.table2}'
tables:
  digits:  # the headline figures
    tasks: [{name: mnist-usps, source: mnist, target: usps}, {name: usps-mnist, source: usps, target: mnist},
            {name: mnist5k-optdigits, source: mnist5k, target: optdigits}]
    seeds: [0, 1, 2]
    teachers: [mdd]
    rows: &srouda [{name: srouda, teacher: mdd, student: srouda}]
  office:  # and those on photos
    tasks: &office [{name: amazon-webcam, source: amazon, target: webcam}, {name: dslr-webcam, source: dslr, target: webcam},
                    {name: amazon-dslr, source: amazon, target: dslr}, {name: dslr-amazon, source: dslr, target: amazon},
                    {name: webcam-dslr, source: webcam, target: dslr}, {name: webcam-amazon, source: webcam, target: amazon}]
    <<: &one {seeds: [0], teachers: [mdd], rows: *srouda}
  pacs:  # with -S eps=2/255
    tasks: [{name: photo-cartoon, source: pacs-photo, target: pacs-cartoon}, {name: photo-sketch, source: pacs-photo, target: pacs-sketch},
            {name: sketch-photo, source: pacs-sketch, target: pacs-photo}]
    <<: *one
  home:  # Office-Home, and VisDA below; published figures are of -S data.protocol=transductive
    tasks: [{name: ar-cl, source: home-art, target: home-clipart}, {name: ar-pr, source: home-art, target: home-product},
            {name: ar-rw, source: home-art, target: home-real}, {name: cl-ar, source: home-clipart, target: home-art},
            {name: cl-pr, source: home-clipart, target: home-product}, {name: cl-rw, source: home-clipart, target: home-real},
            {name: pr-ar, source: home-product, target: home-art}, {name: pr-cl, source: home-product, target: home-clipart},
            {name: pr-rw, source: home-product, target: home-real}, {name: rw-ar, source: home-real, target: home-art},
            {name: rw-cl, source: home-real, target: home-clipart}, {name: rw-pr, source: home-real, target: home-product}]
    <<: *one
  visda: {tasks: [{name: visda, source: visda-synthetic, target: visda-real}], <<: *one}
  table1:  # the paper's Table 1
    tasks: *office
    <<: *one
    rows: [{name: undefended, teacher: mdd, student: undefended}, {name: source-at, teacher: mdd, student: source-at},
           {name: at-uda, teacher: mdd, student: at-uda}, {name: uda-at, teacher: mdd, student: uda-at},
           {name: rfa, teacher: mdd, student: rfa}, {name: srouda, teacher: mdd, student: srouda}]
  table2:  # Table 2
    tasks: [{name: mnist-usps, source: mnist, target: usps}, {name: usps-mnist, source: usps, target: mnist},
            {name: svhn-mnist, source: svhn, target: mnist}, {name: cifar10-stl10, source: cifar10, target: stl10},
            {name: stl10-cifar10, source: stl10, target: cifar10}]
    <<: *one
    rows: &baselines [{name: undefended, teacher: mdd, student: undefended}, {name: source-at, teacher: mdd, student: source-at},
                      {name: at-uda, teacher: mdd, student: at-uda}, {name: uda-at, teacher: mdd, student: uda-at},
                      {name: srouda, teacher: mdd, student: srouda}]
  table2-usps:  # its first two tasks
    {<<: *one, rows: *baselines, tasks: &usps [{name: mnist-usps, source: mnist, target: usps}, {name: usps-mnist, source: usps, target: mnist}]}
  table3:  # Table 3, with -S 'evaluate.attacks=[fgsm,pgd10,pgd20,cw]'
    {<<: *one, rows: *baselines, tasks: [{name: stl10-cifar10, source: stl10, target: cifar10}]}
  table4:  # Table 4
    tasks: [{name: webcam-amazon, source: webcam, target: amazon}, {name: dslr-amazon, source: dslr, target: amazon}]
    seeds: [0]
    teachers: [untrained, mdd, no-rma]
    rows: [{name: no-pretraining, teacher: untrained, student: srouda}, {name: no-meta, teacher: mdd, student: no-meta},
           {name: no-rma, teacher: no-rma, student: srouda}, {name: srouda, teacher: mdd, student: srouda}]
  table5:  # Table 5
    tasks: [{name: webcam-dslr, source: webcam, target: dslr}, {name: dslr-amazon, source: dslr, target: amazon}]
    seeds: [0]
    teachers: [dan, dann, jan, cdan, mdd]
    rows: [{name: dan, teacher: dan, student: srouda}, {name: dann, teacher: dann, student: srouda},
           {name: jan, teacher: jan, student: srouda}, {name: cdan, teacher: cdan, student: srouda},
           {name: srouda, teacher: mdd, student: srouda}]
  alignment:  # the teachers alone
    tasks: *usps
    seeds: [0]
    teachers: [erm, dan, dann, jan, cdan, mdd]
    rows: [{name: erm-teacher, teacher: erm, student: undefended}, {name: dan-teacher, teacher: dan, student: undefended},
           {name: dann-teacher, teacher: dann, student: undefended}, {name: jan-teacher, teacher: jan, student: undefended},
           {name: cdan-teacher, teacher: cdan, student: undefended}, {name: mdd-teacher, teacher: mdd, student: undefended}]
  parts:  # the teacher, with one part taken away
    tasks: *usps
    seeds: [0]
    teachers: [no-rma, no-consistency, no-alignment, no-augmentation, mdd]
    rows: [{name: no-rma-teacher, teacher: no-rma, student: undefended},
           {name: no-consistency-teacher, teacher: no-consistency, student: undefended},
           {name: no-alignment-teacher, teacher: no-alignment, student: undefended},
           {name: no-augmentation-teacher, teacher: no-augmentation, student: undefended},
           {name: mdd-teacher, teacher: mdd, student: undefended}]
  parts-photos:  # the recipe for photos, with one part taken away or replaced
    tasks: [{name: amazon-webcam, source: amazon, target: webcam}, {name: webcam-amazon, source: webcam, target: amazon}]
    seeds: [0]
    teachers: [resnet50, dinov2-small, no-neighbours, mdd]
    rows: [{name: resnet50-teacher, teacher: resnet50, student: srouda},
           {name: small-teacher, teacher: dinov2-small, student: srouda},
           {name: no-neighbours, teacher: no-neighbours, student: srouda}, {name: adamw, teacher: mdd, student: adamw},
           {name: no-distillation, teacher: mdd, student: no-distillation},
           {name: no-borrowing, teacher: mdd, student: no-borrowing}, {name: no-dead-zone, teacher: mdd, student: no-dead-zone},
           {name: no-mirror, teacher: mdd, student: no-mirror}, {name: srouda, teacher: mdd, student: srouda}]
  meta:  # the forms of the meta step, from a good teacher and a poor one
    tasks: [{name: mnist5k-optdigits, source: mnist5k, target: optdigits}]
    seeds: [0, 1, 2]
    teachers: [poor, mdd]
    rows: [{name: poor-no-meta, teacher: poor, student: no-meta}, {name: poor-scalar, teacher: poor, student: scalar-meta},
           {name: poor-exact, teacher: poor, student: srouda}, {name: no-meta, teacher: mdd, student: no-meta},
           {name: scalar-meta, teacher: mdd, student: scalar-meta}, {name: srouda, teacher: mdd, student: srouda}]
  effort:  # time against robustness
    tasks: [{name: usps-mnist, source: usps, target: mnist}]
    seeds: [0]
    teachers: [poor, fifth, half, mdd, triple]
    rows: [{name: twentieth, teacher: poor, student: twentieth}, {name: fifth, teacher: fifth, student: fifth},
           {name: half, teacher: half, student: half}, {name: srouda, teacher: mdd, student: srouda},
           {name: triple, teacher: triple, student: triple}]
  ideas:  # the paper's ideas, where the teacher has much to learn; see docs/results.md for the settings
    tasks: [&mnist-m {name: mnist-mnistm, source: mnist, target: data/mnist-m}]
    seeds: [0, 1, 2]
    teachers: &ablated [mdd, no-rma, no-alignment]
    rows: &ideas [{name: no-mdd, teacher: no-alignment, student: srouda}, {name: no-rma, teacher: no-rma, student: srouda},
                  {name: no-meta, teacher: mdd, student: no-meta}, {name: exact-meta, teacher: mdd, student: exact-meta},
                  {name: srouda, teacher: mdd, student: srouda}]
  ideas-photos: {seeds: [0], teachers: *ablated, rows: *ideas, tasks: [{name: photo-cartoon, source: pacs-photo, target: pacs-cartoon}]}
  rivals:  # at equal time for the second stage
    {<<: *one, tasks: *usps, rows: &rivals [{name: dial, teacher: mdd, student: dial-timed}, {name: artuda, teacher: mdd, student: artuda-timed},
     {name: dart, teacher: mdd, student: dart-timed}, {name: tarot, teacher: mdd, student: tarot-timed}, {name: srouda, teacher: mdd, student: srouda}]}
  rivals-photos: {<<: *one, rows: *rivals, tasks: [&amazon-webcam {name: amazon-webcam, source: amazon, target: webcam}]}
  methods: {<<: *one, rows: *rivals, tasks: [{name: mnist-usps, source: mnist, target: usps}, *mnist-m, *amazon-webcam]}
  wide-eps: {<<: *one, tasks: *usps, rows: [{name: wide-eps, teacher: mdd, student: wide-eps}]}  # the field's usual budget for digits
