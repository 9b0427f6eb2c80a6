"""Translation of SBML and PEtab into a model file and a table. No content is executed, and no URL is fetched."""
