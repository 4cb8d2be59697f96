"""Writes made-up contracts as scanned PDFs: python make_contracts.py FOLDER [COUNT] [DPI]"""

import sys
from pathlib import Path

from PIL import Image, ImageDraw

USUAL = "7. Either party may end this agreement with 90 days' notice."
RISKS = (
    "7. The supplier may end this agreement at once if the company is sold.",
    "7. The company's liability under this agreement has no limit.",
)


def main(folder: Path, count: int = 300, dpi: int = 240) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # A scanner's grain is what makes such files large.
    paper = Image.effect_noise((dpi * 17 // 2, dpi * 11), 12).point(lambda grey: min(grey + 100, 255))
    for number in range(1, count + 1):
        clause = USUAL if number % 5 else RISKS[number % 2]
        text = f"Supply agreement {number}\n\n6. The company pays ${number},000 a year.\n\n{clause}"
        page = paper.copy()
        ImageDraw.Draw(page).text((dpi, dpi), text, font_size=dpi / 6)
        page.save(folder / f"contract-{number:03}.pdf", resolution=dpi, quality=95, subject=clause)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
