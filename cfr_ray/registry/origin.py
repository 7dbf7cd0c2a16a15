"""Which agent an agent was upgraded from. It is a tag of the registered model, which gc keeps."""

from cfr_ray.registry.store import Registry, pages

_TAG = "cfr.upgraded_from"


def origin_of(registry: Registry) -> str | None:
    return registry.tag(_TAG)


def set_origin(registry: Registry, agent: str) -> None:
    registry.set_tag(_TAG, agent)


def related_agents(registry: Registry) -> list[str]:
    """Return the other agents that a chain of upgrades links to this one, in either direction."""
    if not registry.exists():
        return []
    with registry.mlflow() as client:
        models = list(pages(client.search_registered_models, f"tags.`{_TAG}` LIKE '%'"))
    links = [{model.name, model.tags[_TAG]} for model in models]
    related = {registry.agent}
    while more := {name for link in links if link & related for name in link} - related:
        related |= more
    return sorted(related - {registry.agent})
