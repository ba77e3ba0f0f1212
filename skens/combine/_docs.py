"""The parameters and attributes that all combiners have."""

PARTS = {
    "parameters": """
weights : array-like of shape (n_members,), or dict or Series by member name, optional
    The members' weights, scaled to sum to 1. Equal by default.
cost : matrix, or a list or dict of matrices, optional
    The cost of moving mass from a member's label (row) to a target label (column): one matrix for
    all members, a list with one each, or a dict by member name. A DataFrame is aligned by its
    labels. Where there is none, a label costs 0 against itself and 1 against the rest.
kernel : matrix, sparse matrix or skens.transport.Kernel, or a list or dict of them, optional
    In place of `cost`: the similarity between labels and targets.
classes : array-like, optional
    The target labels, in the order of any columns that have no names. By default the cost's
    columns, else the labels in `y`, else those in the column names, else 0 to M - 1.
member_sizes : list of int or int, optional
    The number of columns of each member. By default read from the axes of a 3-D `X`, its column
    names or a list of costs; failing those, the members are of equal size.
""",
    "attributes": """
classes_ : ndarray of shape (n_classes,)
    The target labels, sorted. All outputs follow this order.
member_sizes_ : list of int
    The number of columns of each member.
member_names_ : list
    The members' names in the columns of `X`, or None for each.
weights_ : ndarray of shape (n_members,)
    The members' weights, which sum to 1.
kernels_ : list of skens.transport.Kernel
    What relates each member's labels to the targets; None where they are the targets.
n_features_in_ : int
    The number of columns seen in `fit`.
feature_names_in_ : ndarray of shape (n_features_in_,)
    Their names, if they had any.
""",
}
