"""The audit of a judge. A sheet goes down once, and findings come back once.

    sheet and labels -> scored rows -> analyses, each a function to a frozen result -> words, JSON or a page

`result.audit` takes those steps in turn. `sheet` reads the table and its labels, `scoring` fits the judge and gives the
`scored` rows, and the `analyses` work on those. An `Audit` holds their results, and `report` puts them into words.
`criteria` takes the same steps for several criteria, and `comparison` decides between two systems.
Classes take the same way, through `analyses.classes` to the `ClassAudit` of `class_result`.
"""
