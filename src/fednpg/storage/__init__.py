"""Files: how they are written safely, the format of arrays, and earlier formats."""
