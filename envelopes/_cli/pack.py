import click


@click.command()
def pack() -> None:
    raise NotImplementedError
