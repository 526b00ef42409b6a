"""The end of a step: from every rank's counts to one new bias."""
