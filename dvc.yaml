# The stages, as a matrix over the `grid` of params.yaml. A test holds each to its declaration in srouda_core/pipeline.py.
stages:
  check:
    desc: Refuses bad settings before any other stage starts. Its output never changes, so it reruns nothing.
    cmd: python cli.py check --stamp out/watched/checked
    deps: [params.yaml]
    outs: [out/watched/checked]

  watch:
    foreach: ${folders}
    do:
      desc: Makes `prepare` stale when a file in one of the user's folders changes.
      cmd: python cli.py watch ${key}
      always_changed: true  # DVC itself does not look through a linked folder
      outs: ["out/watched/folder-${key}"]

  prepare:
    matrix:
      task: ${grid.tasks}
    cmd: python cli.py prepare --task ${item.task.name}
    deps:
      - out/watched
      - srouda_core/config/choices.py
      - srouda_core/config/intake.py
      - srouda_core/config/names.py
      - srouda_core/config/params.py
      - srouda_core/config/schema.py
      - srouda_core/config/trees.py
      - srouda_core/data/copies.py
      - srouda_core/data/depth.py
      - srouda_core/data/domains.py
      - srouda_core/data/folders.py
      - srouda_core/data/images.py
      - srouda_core/data/label_files.py
      - srouda_core/data/locating.py
      - srouda_core/data/named.py
      - srouda_core/data/prepare.py
      - srouda_core/data/prepared.py
      - srouda_core/data/shards.py
      - srouda_core/data/sources.py
      - srouda_core/data/splits.py
      - srouda_core/data/table.py
      - srouda_core/errors.py
      - srouda_core/files.py
      - srouda_core/hardware.py
      - srouda_core/progress.py
      - srouda_core/records.py
    params:
      - grid.tasks
      - data
      - recipes
      - srouda_core/config/recipes/${preset}.yaml: [digits.data, thumbnails.data, photos.data]
    outs: ["out/data/${item.task.name}"]

  pretrain:
    matrix:
      task: ${grid.tasks}
      seed: ${grid.seeds}
      teacher: ${grid.teachers}
    cmd: python cli.py pretrain --task ${item.task.name} --seed ${item.seed} --teacher ${item.teacher}
    deps:
      - out/data/${item.task.name}/task.json
      - out/data/${item.task.name}/seen.safetensors
      - out/data/${item.task.name}/source_train
      - out/data/${item.task.name}/target_train
      - srouda_core/attacks/ascent.py
      - srouda_core/attacks/threat.py
      - srouda_core/attacks/verdict.py
      - srouda_core/config/choices.py
      - srouda_core/config/intake.py
      - srouda_core/config/names.py
      - srouda_core/config/params.py
      - srouda_core/config/schema.py
      - srouda_core/config/trees.py
      - srouda_core/data/appearance.py
      - srouda_core/data/augment.py
      - srouda_core/data/copies.py
      - srouda_core/data/depth.py
      - srouda_core/data/domains.py
      - srouda_core/data/folders.py
      - srouda_core/data/images.py
      - srouda_core/data/label_files.py
      - srouda_core/data/locating.py
      - srouda_core/data/named.py
      - srouda_core/data/prepared.py
      - srouda_core/data/shards.py
      - srouda_core/data/table.py
      - srouda_core/errors.py
      - srouda_core/files.py
      - srouda_core/hardware.py
      - srouda_core/measuring
      - srouda_core/methods/adversary.py
      - srouda_core/methods/alignment.py
      - srouda_core/methods/base.py
      - srouda_core/methods/losses.py
      - srouda_core/methods/neighbours.py
      - srouda_core/methods/strangers.py
      - srouda_core/methods/student.py
      - srouda_core/methods/table.py
      - srouda_core/methods/teachers
      - srouda_core/methods/views.py
      - srouda_core/models/backbones.py
      - srouda_core/models/checkpoint.py
      - srouda_core/models/classifier.py
      - srouda_core/models/folded.py
      - srouda_core/models/frozen.py
      - srouda_core/models/intervals.py
      - srouda_core/models/layout.py
      - srouda_core/models/relaxation.py
      - srouda_core/models/winograd.py
      - srouda_core/progress.py
      - srouda_core/records.py
      - srouda_core/training/building.py
      - srouda_core/training/calibration.py
      - srouda_core/training/features.py
      - srouda_core/training/group.py
      - srouda_core/training/loop.py
      - srouda_core/training/muon.py
      - srouda_core/training/optimisers.py
      - srouda_core/training/records.py
      - srouda_core/training/sampler.py
      - srouda_core/training/signs.py
      - srouda_core/training/strangers.py
      - srouda_core/training/trainer.py
    params:
      - preset
      - effort
      - precision
      - model
      - pretrain
      - recipes
      - teachers.${item.teacher}
      - srouda_core/config/recipes/${preset}.yaml:
          [all.pretrain, digits.model, digits.pretrain, thumbnails.model, thumbnails.pretrain, photos.model, photos.pretrain]
    outs: ["out/teachers/${item.task.name}/${item.teacher}/${item.seed}"]

  self-train:
    matrix:
      task: ${grid.tasks}
      seed: ${grid.seeds}
      row: ${grid.rows}
    cmd: python cli.py self-train --task ${item.task.name} --seed ${item.seed} --row ${item.row.name}
    deps:
      - out/data/${item.task.name}/task.json
      - out/data/${item.task.name}/seen.safetensors
      - out/data/${item.task.name}/source_train
      - out/data/${item.task.name}/target_train
      - out/teachers/${item.task.name}/${item.row.teacher}/${item.seed}/teacher.safetensors
      - srouda_core/attacks
      - srouda_core/config/choices.py
      - srouda_core/config/intake.py
      - srouda_core/config/names.py
      - srouda_core/config/params.py
      - srouda_core/config/schema.py
      - srouda_core/config/trees.py
      - srouda_core/data/appearance.py
      - srouda_core/data/augment.py
      - srouda_core/data/copies.py
      - srouda_core/data/depth.py
      - srouda_core/data/domains.py
      - srouda_core/data/folders.py
      - srouda_core/data/images.py
      - srouda_core/data/label_files.py
      - srouda_core/data/locating.py
      - srouda_core/data/named.py
      - srouda_core/data/prepared.py
      - srouda_core/data/shards.py
      - srouda_core/data/table.py
      - srouda_core/errors.py
      - srouda_core/files.py
      - srouda_core/hardware.py
      - srouda_core/methods/adversary.py
      - srouda_core/methods/alignment.py
      - srouda_core/methods/base.py
      - srouda_core/methods/losses.py
      - srouda_core/methods/meta.py
      - srouda_core/methods/neighbours.py
      - srouda_core/methods/strangers.py
      - srouda_core/methods/student.py
      - srouda_core/methods/students
      - srouda_core/methods/table.py
      - srouda_core/methods/teachers/erm.py
      - srouda_core/methods/teachers/mdd.py
      - srouda_core/methods/views.py
      - srouda_core/models/backbones.py
      - srouda_core/models/checkpoint.py
      - srouda_core/models/classifier.py
      - srouda_core/models/folded.py
      - srouda_core/models/foreign.py
      - srouda_core/models/frozen.py
      - srouda_core/models/intervals.py
      - srouda_core/models/layout.py
      - srouda_core/models/relaxation.py
      - srouda_core/models/winograd.py
      - srouda_core/progress.py
      - srouda_core/records.py
      - srouda_core/training/building.py
      - srouda_core/training/calibration.py
      - srouda_core/training/features.py
      - srouda_core/training/group.py
      - srouda_core/training/loop.py
      - srouda_core/training/muon.py
      - srouda_core/training/optimisers.py
      - srouda_core/training/records.py
      - srouda_core/training/sampler.py
      - srouda_core/training/signs.py
      - srouda_core/training/strangers.py
      - srouda_core/training/trainer.py
    params:
      - preset
      - norm
      - eps
      - effort
      - precision
      - model
      - pretrain
      - self_train
      - recipes
      - students.${item.row.student}
      - srouda_core/config/recipes/${preset}.yaml:
          [all.eps, all.self_train, digits.self_train, thumbnails.self_train, photos.self_train,
           small-eps.self_train, dinov2.self_train, certified.self_train]
    outs: ["out/students/${item.task.name}/${item.row.name}/${item.seed}"]

  evaluate:
    matrix:
      task: ${grid.tasks}
      seed: ${grid.seeds}
      row: ${grid.rows}
    cmd: python cli.py evaluate --task ${item.task.name} --seed ${item.seed} --row ${item.row.name}
    deps:
      - out/data/${item.task.name}
      - out/teachers/${item.task.name}/${item.row.teacher}/${item.seed}
      - out/students/${item.task.name}/${item.row.name}/${item.seed}
      - srouda_core/attacks
      - srouda_core/config/choices.py
      - srouda_core/config/intake.py
      - srouda_core/config/names.py
      - srouda_core/config/params.py
      - srouda_core/config/schema.py
      - srouda_core/config/trees.py
      - srouda_core/data/prepared.py
      - srouda_core/data/shards.py
      - srouda_core/data/table.py
      - srouda_core/errors.py
      - srouda_core/evaluation/alarm.py
      - srouda_core/evaluation/checks.py
      - srouda_core/evaluation/curves.py
      - srouda_core/evaluation/declining.py
      - srouda_core/evaluation/evidence.py
      - srouda_core/evaluation/exhibits.py
      - srouda_core/evaluation/records.py
      - srouda_core/evaluation/robustness.py
      - srouda_core/evaluation/statistics.py
      - srouda_core/evaluation/trial.py
      - srouda_core/files.py
      - srouda_core/hardware.py
      - srouda_core/models/backbones.py
      - srouda_core/models/checkpoint.py
      - srouda_core/models/classifier.py
      - srouda_core/models/folded.py
      - srouda_core/models/foreign.py
      - srouda_core/models/frozen.py
      - srouda_core/models/intervals.py
      - srouda_core/models/layout.py
      - srouda_core/models/relaxation.py
      - srouda_core/models/winograd.py
      - srouda_core/progress.py
      - srouda_core/records.py
      - srouda_core/training/records.py
    params:
      - precision
      - evaluate
      - recipes
      - srouda_core/config/recipes/${preset}.yaml: [digits.evaluate, thumbnails.evaluate, photos.evaluate]
    outs: ["out/evaluations/${item.task.name}/${item.row.name}/${item.seed}"]

  ablate:
    cmd: python cli.py ablate --all-tasks
    deps: [out/evaluations, srouda_core]
    params: [grid]
    outs: [out/tables/results.md, out/tables/results.csv, out/tables/results.tex]
    metrics: [out/tables/summary.json]

  report:
    cmd: python cli.py report --all-tasks
    deps: [out/evaluations, srouda_core]
    params: [grid]
    outs: [out/report.html, out/figures]

  dial:
    foreach: ${dial}
    do:
      cmd: python cli.py dial ${item} --keep_model --out out/dial/${key}
      deps: [out/watched/checked, srouda_core]
      params: [dial_flags, evaluate, precision]
      outs: ["out/dial/${key}"]
