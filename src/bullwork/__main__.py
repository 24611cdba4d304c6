"""`python -m bullwork` is the `bullwork` command."""

from bullwork.cli import main

if __name__ == "__main__":
    main(prog_name="bullwork")
