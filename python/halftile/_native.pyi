version: str

def set_classes(
    scaled: type, quantized: type, stream: type, packed: type, report: type, /
) -> None: ...
def bind(
    name: str,
    module: str,
    doc: str,
    parameters: tuple[str, ...],
    positional: int,
    defaults: dict[str, object],
    /,
) -> object: ...
