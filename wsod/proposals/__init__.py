"""Class-agnostic region proposals: from Selective Search, or imported from files."""
