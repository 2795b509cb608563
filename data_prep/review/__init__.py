"""The workbook in which a person reviews a translation, and the corrections that come back from it."""
