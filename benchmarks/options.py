"""Types for command-line options."""

import argparse


def names(known):
    """Parses a list with commas, in which `growth` stands for every `growth-...`."""

    def parse(text):
        chosen = []
        for word in text.lower().replace(",", " ").split():
            matches = [word] if word in known else [name for name in known if name.startswith(f"{word}-")]
            if not matches:
                raise argparse.ArgumentTypeError(f"no {word!r}; choose from {', '.join(known)}")
            chosen += matches
        return tuple(dict.fromkeys(chosen))

    return parse


def positive(kind):
    def positive_number(text):
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive_number
