"""`python -m formlets`."""

from formlets.cli.main import main

if __name__ == "__main__":
    main()
