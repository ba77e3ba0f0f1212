"""The parameters and attributes that all combiners have."""

PARTS = {
    "parameters": """
weights : array-like of shape (n_members,), or dict or Series by member name, optional
    The members' weights, scaled to sum to 1. Equal by default.
cost : matrix, or a list or dict of matrices, optional
    The cost of moving mass from a member's label (row) to a target label (column): one matrix for
    all members, a list with one each, or a dict by member name. A DataFrame, or what
    `skens.costs` builds, is aligned by its labels. Where there is none, a label costs 0 against
    itself and 1 against the rest.
kernel : matrix, sparse matrix or skens.transport.Kernel, or a list or dict of them, optional
    In place of `cost`: the similarity between labels and targets.
classes : array-like, optional
    The target labels, in the order of any columns that have no names. By default the cost's
    columns, else the labels in `y`, else those in the column names, else 0 to M - 1.
multilabel : bool, default=False
    Whether the members give an independent score from 0 to 1 for each label. A 2-D `y` implies
    it. The result is then not normalised either, unless `y` has one label per row or the kernel
    comes from `skens.costs.from_attributes`.
threshold : float, array-like of shape (n_classes,) or dict by label, default=0.5
    The multi-label score above which `predict` gives a label. A list follows `classes` if that is
    given, and else `classes_`.
member_sizes : list of int or int, optional
    The number of columns of each member. By default read from the axes of a 3-D `X`, its column
    names or a list of costs; failing those, the members are of equal size.
input_type : {"auto", "proba", "binary", "logits", "binary_logits", "labels"}, default="auto"
    What `X` holds. "binary" is one column for each member, with the probability of the second of
    two classes, and "binary_logits" is its log-odds. "logits" are also log-probabilities. "labels"
    is one column for each member, with its vote. "auto" is "proba", unless named columns and the
    labels in `y` or `classes` show "binary" or "labels".
missing_labels : {"unknown", "impossible"}, optional
    What a member says about the targets that it lacks. With "unknown" it says nothing, as suits a
    specialist: it takes them, and the total of its own labels, from the members' consensus. With
    "impossible" they have probability 0. Unset, it is "impossible" with a warning, or "unknown"
    for multi-label scores.
tune : bool, default=False
    Fit the weights, the calibration and any `reg` to `y` by log loss. With few labels they stay
    near their untuned values. `X` must come from rows that the members were not trained on.
max_members : int, optional
    With `tune`: the most members that keep a weight above 0, chosen by greedy selection. A table
    with names may then omit the others, and an ensemble doesn't run them to predict.
scoring : str or callable, optional
    With `tune`: a scikit-learn scorer, such as "roc_auc", by which members are selected and
    weighed. Their weights and calibration by log loss are used where they score better.
learn_cost : bool, default=False
    Estimate how each member's labels relate to the targets from `X` and `y`, with `cost` or
    `kernel` as the prior. A member whose labels differ from the targets then needs neither.
verbose : int, default=0
    Above 0, a `transform` or a prediction that takes long shows a progress bar.
""",
    "attributes": """
classes_ : ndarray of shape (n_classes,)
    The target labels: sorted, or in the order of the columns of a 2-D `y`. All outputs follow it.
member_sizes_ : list of int
    The number of columns of each member.
member_names_ : list
    The members' names in the columns of `X`, or None for each.
member_labels_ : list of ndarray
    The labels of each member's columns, or their positions where they are not known.
weights_ : ndarray of shape (n_members,)
    The members' weights, which sum to 1.
kernels_ : list of skens.transport.Kernel
    The kernel from each member's labels to the targets; None where they are the targets.
calibration_ : Bunch or None
    What `tune` fitted. For each member: `floors`, `temperatures` and, on independent scores,
    `offsets`. For the result: a `temperature`, a `bias` for each target, and `confusions` with
    their `means`, which may be None. Their targets follow `classes` if that is given.
costs_ : list of skens.costs.Similarity
    With `learn_cost`: the share of each member's labels that each target takes.
n_features_in_ : int
    The number of columns seen in `fit`.
feature_names_in_ : ndarray of shape (n_features_in_,)
    Their names, if they had any.
""",
}
