"""The model behind `solve`: the residual is a sum of named terms, each a linear function of some features.

`terms` gives each block of features a basis, `priors` says how large a term may be, and `links` relates the sum to a
label. `fitting` makes a `model` of them, by way of `averaged` for few examples and `point` for many.
Arrays here are of one problem, without the batch.
"""
