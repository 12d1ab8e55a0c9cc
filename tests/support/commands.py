"""Looking at what a command wrote."""

import qarray as qa


def quantized_names(path):
    return {name for name, value in qa.load(path).items() if isinstance(value, qa.QuantizedArray)}


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
