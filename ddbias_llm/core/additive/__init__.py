"""The model behind `solve`: the residual is a sum of named terms, each a linear function of some features.

`terms` gives each block of features a basis, `priors` says how large a term may be, and `links` relates the sum to a
label. A `design` lays them out, and is fitted by `averaged` for few examples and by `point` for many, with weights from
`outliers` and `noise`. `fitting` weighs that fit against `no_bias`, and makes a `model` of it.
Arrays here are of one problem, without the batch. A latent number is on the link's scale, before it becomes a label.
"""
