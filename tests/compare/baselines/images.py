"""Two tiny domains to classify, and LEAR's settings for them."""

from PIL import ImageOps

from tests import tiny

SETTINGS = {
    "lear": {"blocks": 1, "width": 8},
    "train": {"batch_size": 6, "epochs": 3, "deepspeed": False, "dtype": "float32"},
}


def write_domains(root):
    for split, count in (("train", 8), ("test", 3)):
        for colour in tiny.COLOURS:
            for name, label in (("bright", colour), ("faded", f"not {colour}")):
                (folder := root / name / split / label).mkdir(parents=True)
                for number in range(count):
                    image = tiny.picture(colour, f"{split}{number}")
                    image = image if name == "bright" else ImageOps.invert(image)
                    image.save(folder / f"{number}.png")
    return [root / "bright", root / "faded"]
