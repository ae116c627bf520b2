import click


@click.command()
def infer() -> None:
    raise NotImplementedError
