# The best recipe that we know. `all` applies first, then the kind of data, then what suits the student. params.yaml explains each key.
# The amounts under `augment`, and `eps_margin`, are the most: measurements on the data lower them.
all:
  eps: 8/255
  pretrain:
    {measure: true, optimiser: adamw, backbone_lr: 1, weight_decay: 0.05, schedule: one-cycle, batch: 64, balance: 1,
     consistency: 1, confidence: 0.9, target_augment: 0.7, usual_images: [300, 100000], gpu_effort: 1}
  self_train:
    {optimiser: muon, weight_decay: 0.05, schedule: one-cycle, gpu_effort: 4, rehearse: 0.125,
     attack_steps: 1, random_start: true, eps_warmup: 0.2, soft_labels: true, strangers: true, calibrate: true,
     meta: exact, meta_every: 20, meta_weight: 0.1, anchor: true, teacher_lr: 1e-4}

digits:  # drawn or simple images: a small network learns from scratch, and its copy is the student
  data: {size: null}  # 32, 48 or 64, as the target's images are
  model: {backbone: convnet, resolution: 32, mirror: false}
  pretrain:
    {backbone: same, frozen: false, bottleneck: 0, steps: 1600, optimiser: muon, lr: 8e-3,
     alignment: 0.5, debias: 0.5, rma_patch: 2, neighbours: 0,
     augment: {rotate: 17, zoom: 0.3, stretch: 0.4, shear: 0.3, shift: 0.12, warp: 0.06, stroke: 1, colour: 0, flip: false,
               invert: 0.5, light: 0.5, texture: 0.7}}
  self_train:
    {steps: 2400, batch: 64, lr: 6e-3, backbone_lr: 1, distil: 0, eps_margin: 0.05, usual_images: [1000, 100000],
     augment: {rotate: 10, zoom: 0.1, stretch: 0.1, shear: 0.15, shift: 0.08, warp: 0.04, stroke: 0, colour: 0, flip: false}}
  evaluate: {sample: 256}

photos:  # a head on frozen pretrained features teaches a pretrained ResNet
  data: {size: 224}
  model: {backbone: resnet18, resolution: 112, mirror: true}
  pretrain: &frozen_teacher
    {backbone: dinov2-base, frozen: true, bottleneck: 256, steps: 600, lr: 5e-4,
     alignment: 0.2, debias: 0, rma_patch: 28, neighbours: 10,
     augment: {rotate: 0, zoom: 0.1, stretch: 0, shear: 0, shift: 0.1, warp: 0, stroke: 0, colour: 0, flip: true}}
  self_train: &pretrained_student
    {steps: 1600, batch: 32, lr: 3e-3, backbone_lr: 0.6, distil: 10, usual_images: [2000, 5000],
     attack_steps: 2, eps_margin: 0, dead_zone: 1.25, borrow: 0.5, meta_every: 40,
     augment: {rotate: 12, zoom: 0.2, stretch: 0.15, shear: 0, shift: 0.15, warp: 0, stroke: 0, colour: 0, flip: true}}
  evaluate: {sample: 32}

thumbnails:  # the same for photos of up to 64 px, which both networks enlarge
  data: {size: null}
  model: {backbone: resnet18, resolution: 96, mirror: true}
  pretrain: {<<: *frozen_teacher, resolution: 140, rma_patch: 6}
  self_train: {<<: *pretrained_student}
  evaluate: {sample: 32}

small-eps:  # for photos under 4/255, unless you name the student: it has little to unlearn, so one that knows more wins
  self_train: {backbone: dinov2, steps: 800, attack_steps: 1, eps_margin: 2/255}

dinov2:  # as the student; at a ResNet's rate it forgets what it knows, its first layers soonest
  self_train: {optimiser: adamw, backbone_lr: 0.03, layer_decay: 0.2, clip: 0.1}

certified:  # a network that suits interval bounds learns from scratch, whatever the teacher
  self_train:
    {backbone: boxnet, steps: 8000, batch: 64, optimiser: adamw, lr: 1.5e-3, backbone_lr: 1, usual_images: [1000, 100000],
     eps_margin: 0.015, eps_warmup: 0.3, dead_zone: 1, distil: 0, borrow: 0, rehearse: 0.01,
     augment: {rotate: 6, zoom: 0.06, stretch: 0.06, shear: 0.1, shift: 0.05, warp: 0.025}}
