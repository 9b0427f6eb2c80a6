# Simulated, not measured: a PEtab problem in which a ligand activates a receptor
format_version: 1
parameter_file: receptor-parameters.tsv
problems:
  - sbml_files: [receptor.xml]
    condition_files: [receptor-conditions.tsv]
    observable_files: [receptor-observables.tsv]
    measurement_files: [receptor-measurements.tsv]
