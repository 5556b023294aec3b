CONTEXT = None


def dial() -> None: ...
