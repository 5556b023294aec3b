"""Every method, as `name: "file:Class"`. Strings, so that settings can be checked without importing torch."""

TEACHERS = {
    "mdd": "mdd:MDD",
    "dan": "dan:DAN",
    "dann": "dann:DANN",
    "jan": "jan:JAN",
    "cdan": "cdan:CDAN",
    "erm": "erm:ERM",
}

STUDENTS = {
    "srouda": "srouda:SRoUDA",
    "uda": None,  # the teacher as it is
    "source-at": "source_at:SourceAT",
    "at-uda": "at_uda:ATUDA",
    "uda-at": "uda_at:UDAAT",
    "rfa": "rfa:RFA",
    "dial": "dial:DIAL",
    "artuda": "artuda:ARTUDA",
    "dart": "dart:DART",
    "tarot": "tarot:TAROT",
}
