# The stages, as a matrix over the `grid` of params.yaml. Each lists only the code and settings that decide it.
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
      deps: ["${item}"]
      outs: ["out/watched/folder-${key}"]

  prepare:
    matrix:
      task: ${grid.tasks}
    cmd: python cli.py prepare --task ${item.task.name}
    deps:
      - out/watched
      - srouda_core/data
      - srouda_core/tensor_files.py
      - stages/prepare.py
    params:
      - grid.tasks
      - preset
      - data
      - recipes.${preset}.digits.data
      - recipes.${preset}.thumbnails.data
      - recipes.${preset}.photos.data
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
      - srouda_core/config
      - srouda_core/data
      - srouda_core/hardware.py
      - srouda_core/methods
      - srouda_core/models
      - srouda_core/training
      - stages/pretrain.py
    params:
      - preset
      - effort
      - precision
      - model
      - pretrain
      - teachers.${item.teacher}
      - recipes.${preset}.all.pretrain
      - recipes.${preset}.digits.model
      - recipes.${preset}.digits.pretrain
      - recipes.${preset}.thumbnails.model
      - recipes.${preset}.thumbnails.pretrain
      - recipes.${preset}.photos.model
      - recipes.${preset}.photos.pretrain
    outs: ["out/teachers/${item.task.name}/${item.teacher}/${item.seed}"]

  self-train:
    matrix:
      task: ${grid.tasks}
      seed: ${grid.seeds}
      row: ${grid.rows}
    cmd: >-
      python cli.py self-train --task ${item.task.name} --seed ${item.seed} --row ${item.row.name}
    deps:
      - out/data/${item.task.name}/task.json
      - out/data/${item.task.name}/seen.safetensors
      - out/data/${item.task.name}/source_train
      - out/data/${item.task.name}/target_train
      - out/teachers/${item.task.name}/${item.row.teacher}/${item.seed}/teacher.safetensors
      - srouda_core/attacks/ascent.py
      - srouda_core/config
      - srouda_core/data
      - srouda_core/hardware.py
      - srouda_core/methods
      - srouda_core/models
      - srouda_core/training
      - stages/self_train.py
    params:
      - preset
      - eps
      - effort
      - precision
      - model
      - self_train
      - students.${item.row.student}
      - recipes.${preset}.all.eps
      - recipes.${preset}.all.self_train
      - recipes.${preset}.digits.self_train
      - recipes.${preset}.thumbnails.self_train
      - recipes.${preset}.photos.self_train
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
      - srouda_core/evaluation
      - srouda_core/hardware.py
      - srouda_core/models
      - stages/evaluate.py
    params:
      - eps
      - precision
      - evaluate
      - students.${item.row.student}
      - recipes.${preset}
    outs: ["out/evaluations/${item.task.name}/${item.row.name}/${item.seed}"]

  ablate:
    cmd: python cli.py ablate --all-tasks
    deps: [out/evaluations, srouda_core/reporting, stages/ablate.py]
    params: [grid]
    outs: [out/tables/results.md, out/tables/results.csv, out/tables/results.tex]
    metrics: [out/tables/summary.json]

  report:
    cmd: python cli.py report --all-tasks
    deps: [out/evaluations, out/tables/summary.json, srouda_core/reporting, stages/report.py]
    params: [grid]
    outs: [out/report.html, out/figures]

  dial:
    foreach: ${dial}
    do:
      cmd: python cli.py dial ${item} --keep_model --out out/dial/${key}
      deps: [out/watched/checked, srouda_core/attacks, srouda_core/data, srouda_core/methods, srouda_core/models, srouda_core/training, stages/dial.py]
      params: [dial_flags, evaluate, precision]
      outs: ["out/dial/${key}"]
