"""Formats durations and sizes for display."""


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_size(byte_count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if byte_count < 1024:
            return f"{byte_count:.{0 if unit == 'bytes' else 1}f} {unit}"
        byte_count /= 1024
    return f"{byte_count:.1f} TiB"
