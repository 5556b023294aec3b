"""Every method, as `name: "module:Class"`. Strings, so that settings can be checked without importing torch."""

TEACHERS = {
    "mdd": "teachers.mdd:MDD",
    "dan": "teachers.dan:DAN",
    "dann": "teachers.dann:DANN",
    "jan": "teachers.jan:JAN",
    "cdan": "teachers.cdan:CDAN",
    "erm": "teachers.erm:ERM",
}

STUDENTS = {
    "srouda": "students.srouda:SRoUDA",
    "uda": None,  # the teacher as it is
    "source-at": "students.source_at:SourceAT",
    "at-uda": "students.at_uda:ATUDA",
    "uda-at": "students.uda_at:UDAAT",
    "rfa": "students.rfa:RFA",
    "dial": "students.dial:DIAL",
    "artuda": "students.artuda:ARTUDA",
    "dart": "students.dart:DART",
    "tarot": "students.tarot:TAROT",
    "certified": "students.certified:Certified",
}
