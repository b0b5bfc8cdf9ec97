"""The layouts in which other tools and serving engines store quantized weights.

`pairing`, `weights`, `scales`, `settings` and `vocabulary` read them. `schemes` and `layouts` write
them, and `serving` knows what the engines run. docs/file-formats.md lists the layouts.
"""
