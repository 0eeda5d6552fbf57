"""The KV pools and the request tables. The modules here test the MHA and MLA pools, which the others build on."""
