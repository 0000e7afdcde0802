"""What a view says of one person at a time, along their path through each tree."""

import numpy as np

_LEVELS_UP = 3  # larger nodes say little of one person
_GRID = 128  # amounts are compared on this many steps
_BANDWIDTHS = (0.5, 3, 8)  # in steps: for amounts without noise, with about ours, and with more


def model_features(view, X, y):
    """Rows × features for the people `X` and `y`, from the model in `view`."""
    leaves = view.leaves_of(X)
    values, sizes = view.values[leaves], view.sizes[leaves]
    errors = abs(values - y)
    by_tree = errors, errors**2, np.log(errors + y.std() / 20), errors < 1e-9, errors > 0.999
    by_tree += view.depths[leaves], sizes, errors * sizes, view.size_variances[leaves] > 100
    outputs = view.forest.outputs(np.ascontiguousarray(X)).reshape(len(y), -1)[:, -1]
    overall = y, abs(outputs - y), values.std(axis=0), *np.quantile(errors, [0.1, 0.5, 0.9], axis=0)
    return np.column_stack([*overall, *(each.mean(axis=0) for each in by_tree)])


def record_features(view, X, y):
    """Rows × features for the people `X` and `y`, from the sums in the RecordView `view`.

    They are the sizes and means of the last nodes on each path, and how like the person's own the
    amounts of single rows in those nodes are.
    """
    amounts, low, high = view.amounts_of(y), view.lone_amounts.min(), view.lone_amounts.max()
    steps, lone_steps = (
        np.rint((each - low) / (high - low) * (_GRID - 1)).clip(0, _GRID - 1).astype(int)
        for each in (amounts, view.lone_amounts)
    )
    # Several candidates often set the same row apart, so each amount counts once in a node.
    lone = np.zeros((len(view.sizes), _GRID), np.float32)
    lone[view.lone_nodes, lone_steps] = 1
    distances = np.subtract.outer(range(_GRID), range(_GRID))
    kernels = (np.exp(-((distances / width) ** 2) / 2, dtype=np.float32) for width in _BANDWIDTHS)
    likenesses = [lone @ (kernel * (kernel > 1e-6)) for kernel in kernels]
    nodes, n_lone, columns = view.leaves_of(X), lone.sum(axis=1), []
    for level in range(_LEVELS_UP + 1):
        sizes, errors = view.sizes[nodes], abs(view.means[nodes] - amounts) / (high - low)
        by_tree = [np.log(sizes), 1 / sizes, sizes == 5, errors, errors**2, errors * sizes]
        by_tree += [np.log(sizes * (1 - errors).clip(0) + 0.5)]  # with classes: those of its own
        if level:
            by_tree.append(n_lone[nodes])
            for likeness in likenesses:
                near = likeness[nodes, steps]
                by_tree += [near / (1 + n_lone[nodes]), np.log(near + 0.05)]
        columns += [each.mean(axis=0) for each in by_tree]
        nodes = view.parents[nodes]
    return np.column_stack(columns)
