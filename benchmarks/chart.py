"""Draws the training benchmark as an SVG bar chart."""

SIDES = {"tessera": ("Tessera", "#1f77b4"), "best": ("PyTorch at its best", "#ff7f0e"), "stock": ("PyTorch, stock", "#b0b0b0")}


def draw(rows, caption):
    """`rows` are the cases of the "training" section. Bars are images a second."""
    width, height, left, top, floor = 900, 330, 20, 70, 270
    speeds = [{side: row["images"] * 1e3 / row[side]["ms"] for side in SIDES if side in row} for row in rows]
    scale = (floor - top) / max(max(each.values()) for each in speeds)
    slot = (width - 2 * left) / len(rows)
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']

    def text(x, y, words, style=""):
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>')

    def box(x, y, w, h, colour):
        parts.append(f'<rect x="{x:.1f}" y="{y:.1f}" width="{w:.1f}" height="{h:.1f}" fill="{colour}"/>')

    text(left, 24, "ResNet-50 training, images a second", 'font-size="16" font-weight="bold"')
    for i, (label, colour) in enumerate(SIDES[side] for side in speeds[0]):
        box(440 + 150 * i, 13, 12, 12, colour)
        text(456 + 150 * i, 24, label)
    for i, (row, speed) in enumerate(zip(rows, speeds)):
        x, bar = left + i * slot + slot / 8, slot / 4
        for j, (side, value) in enumerate(speed.items()):
            box(x + j * bar, floor - value * scale, bar - 1, value * scale, SIDES[side][1])
            text(x + (j + 0.5) * bar, floor - value * scale - 3, f"{value:.1f}", 'font-size="10" text-anchor="middle"')
        centred = 'text-anchor="middle"'
        if "best" in speed:
            text(x + 1.5 * bar, top - 20, f"{speed['tessera'] / speed['best']:.2f}×", f'{centred} font-weight="bold"')
        text(x + 1.5 * bar, floor + 16, f"batch {row['batch']}", centred)
        text(x + 1.5 * bar, floor + 30, "1 rank" if row["ranks"] == 1 else f"× {row['ranks']} ranks", centred)
    text(left, height - 8, caption, 'font-size="11" fill="#555"')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>"]) + "\n"
