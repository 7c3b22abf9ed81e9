"""The report's charts, as Plotly's JSON. Colours are names such as `@completed`, which the page's theme fills in."""
