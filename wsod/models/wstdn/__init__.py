"""WSTDN: attention MIL over proposals, refined online with MTR and BBM."""
