"""The registry of methods. docs/architecture.md shows how to add one."""

from drf_flower.federation.method import Method
from drf_flower.methods import joint, merge, private, refit

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        *merge.METHODS,
        refit.METHOD,
        joint.METHOD,
        private.METHOD,
    )
}
