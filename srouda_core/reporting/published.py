"""Figures from the SRoUDA paper's Tables 1, 2, 4 and 5: clean and PGD-20 accuracy in %, at ε = 8/255."""

Pair = tuple[float, float]

_OFFICE = ["amazon webcam", "dslr webcam", "amazon dslr", "dslr amazon", "webcam dslr", "webcam amazon"]
_SMALL = ["mnist usps", "usps mnist", "svhn mnist", "cifar10 stl10", "stl10 cifar10"]

# By the name of the row in params.yaml.
_TABLES: list[tuple[list[str], dict[str, list[Pair]]]] = [
    (
        _OFFICE,
        {
            "undefended": [(94.50, 0), (98.40, 0), (93.50, 0), (74.60, 0.65), (100, 0), (72.20, 1.93)],
            "source-at": [(28.23, 6.45), (45.16, 26.61), (16.13, 6.45), (9.46, 5.59), (62.90, 25.81), (12.69, 5.81)],
            "at-uda": [(74.09, 34.47), (91.19, 70.57), (73.49, 19.28), (39.65, 24.46), (98.59, 66.87), (55.31, 35.39)],
            "uda-at": [(75.81, 62.90), (91.13, 53.23), (83.87, 43.55), (64.52, 53.33), (95.16, 51.61), (64.52, 53.12)],
            "srouda": [(95.97, 84.68), (96.77, 83.87), (91.94, 85.48), (72.47, 57.20), (100, 88.71), (67.10, 57.42)],
        },
    ),
    (
        _SMALL,
        {
            "undefended": [(95.60, 12.31), (97.36, 35.23), (89.20, 41.19), (68.82, 9.28), (59.16, 13.29)],
            "source-at": [(76.13, 57.90), (54.63, 48.59), (22.63, 15.14), (42.71, 24.08), (35.53, 21.41)],
            "at-uda": [(93.42, 69.76), (96.35, 74.83), (73.83, 67.55), (50.33, 28.51), (33.37, 18.80)],
            "uda-at": [(92.43, 83.26), (97.85, 93.56), (65.09, 63.64), (58.64, 36.86), (40.72, 25.53)],
            "srouda": [(95.02, 87.59), (98.50, 96.44), (88.72, 87.16), (50.75, 31.57), (62.04, 38.50)],
        },
    ),
    (
        ["webcam amazon", "dslr amazon"],
        {
            "no-pretraining": [(50.75, 40.22), (40.43, 22.15)],
            "no-meta": [(64.52, 53.12), (68.17, 54.84)],
            "no-rma": [(63.44, 51.40), (72.04, 52.90)],
        },
    ),
    (
        ["webcam dslr", "dslr amazon"],
        {
            "dan": [(91.94, 82.26), (59.78, 43.23)],
            "dann": [(98.39, 83.87), (68.60, 49.25)],
            "jan": [(96.77, 87.10), (62.58, 48.82)],
            "cdan": [(98.39, 72.58), (70.97, 51.61)],
        },
    ),
]


def published(source: str, target: str, row: str) -> Pair | None:
    task, row = f"{source} {target}", "undefended" if row == "uda" else row
    return next((rows[row][tasks.index(task)] for tasks, rows in _TABLES if task in tasks and row in rows), None)
