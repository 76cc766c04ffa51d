"""The one decoder that every family is a setting of. A sublayer returns its rank's term of a sum over ranks."""
