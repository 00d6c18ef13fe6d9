"""Tables, plots and the one HTML page.

Build a `document.Page` of sections, draw its figures with `plots`, then render it:

    scores = Table(["signal", "AUROC"], [["probe", estimate], ["self_report", None]])
    page = Page("Harm", [Section("Signals", ["A paragraph.", scores, plots.roc("ROC", curves)])])
    html.write_page(page, folder / "report.html")
    terminal.show(scores)  # a page, a section or one block; figures are left out
    markdown.render(page)  # the same

Every string is plain text in all three forms, so users' and models' words need no escaping.
"""
