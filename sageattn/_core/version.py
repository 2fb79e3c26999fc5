"""The version of the package. The build reads this file by itself."""

VERSION = "0.1.0"
