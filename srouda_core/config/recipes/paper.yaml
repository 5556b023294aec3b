# The SRoUDA paper's text, with its gaps filled from the authors' code: see docs/paper.md.
# `all` applies first, then the kind of data. params.yaml explains each key.
all:
  eps: 8/255
  pretrain:
    {measure: false, balance: 0, debias: 0, backbone: same, frozen: false,
     steps: 20000, batch: 32, optimiser: sgd, lr: 0.004, weight_decay: 5e-4,
     schedule: inverse, alignment: 1, rma_patch: 2, consistency: 0, confidence: 0.95, neighbours: 0, target_augment: 1,
     usual_images: [1, 5000000], gpu_effort: 1,
     augment: {rotate: 10, zoom: 0, stretch: 0, shear: 0, shift: 0, warp: 0, stroke: 0, colour: 0, flip: true}}
  self_train:
    {steps: 20000, batch: 128, optimiser: adam, lr: 0.0015, backbone_lr: 1, weight_decay: 0, schedule: constant,
     rehearse: 0, attack_steps: 10, random_start: false, eps_margin: 0, eps_warmup: 0, soft_labels: false, distil: 0,
     strangers: false, calibrate: false, meta: scalar, meta_every: 1, meta_weight: 1, anchor: false, teacher_lr: 0.001,
     usual_images: [1, 5000000], gpu_effort: 1,
     augment: {rotate: 10, zoom: 0, stretch: 0, shear: 0, shift: 0, warp: 0, stroke: 0, colour: 0, flip: true}}
digits:
  data: {size: 32}
  model: {backbone: dtn, resolution: 32, mirror: false}
  pretrain: {bottleneck: 0, backbone_lr: 1, augment: {flip: false}}
  self_train: {augment: {flip: false}}
  evaluate: {sample: 256}
thumbnails:
  data: {size: 32}
  model: {backbone: wide_resnet50_2, resolution: 32, mirror: false}
  pretrain: {bottleneck: 1024, backbone_lr: 0.1}
  self_train: {}
  evaluate: {sample: 256}
photos:
  data: {size: 224}
  model: {backbone: resnet50, resolution: 224, mirror: false}
  pretrain: {bottleneck: 1024, backbone_lr: 0.1}
  self_train: {}
  evaluate: {sample: 32}

small-eps: {self_train: {}}
dinov2: {self_train: {}}
certified:
  self_train: {backbone: boxnet}
