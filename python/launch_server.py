"""`python -m launch_server`: one Baton worker."""

from baton.launch_server import main

if __name__ == "__main__":
    main()
