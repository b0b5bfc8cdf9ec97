"""Printing Markdown tables, a row at a time."""

from . import roofline


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*("---" for _ in cells))


def costliest(title: str, kernels: list[roofline.Kernel], count: int) -> None:
    """List `count` of the `kernels`, with their results and the operations that they come from."""
    print(f"\nThe costliest kernels of {title}, in modelled ms:")
    for kernel in sorted(kernels, key=lambda kernel: -kernel.seconds)[:count]:
        results = " ".join(map(str, kernel.results))
        print(f"  {1e3 * kernel.seconds:6.3f} {kernel.kind:9} {results[:80]} {kernel.source[-70:]}")
