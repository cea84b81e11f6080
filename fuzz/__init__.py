"""The fault simulator, its auditor, and fuzz targets for the parsers."""
