<?xml version="1.0" encoding="UTF-8"?>
<sbml xmlns="http://www.sbml.org/sbml/level3/version2/core" level="3" version="2">
  <model id="receptor">
    <listOfCompartments>
      <compartment id="cell" size="1" spatialDimensions="3" constant="true"/>
    </listOfCompartments>
    <listOfSpecies>
      <species id="R" compartment="cell" initialConcentration="1" hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
      <species id="Rp" compartment="cell" initialConcentration="0" hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
    </listOfSpecies>
    <listOfParameters>
      <parameter id="ligand" value="1" constant="true"/>
      <parameter id="k_on" value="1" constant="true"/>
      <parameter id="k_off" value="1" constant="true"/>
    </listOfParameters>
    <listOfReactions>
      <reaction id="activation" reversible="false">
        <listOfReactants><speciesReference species="R" stoichiometry="1" constant="true"/></listOfReactants>
        <listOfProducts><speciesReference species="Rp" stoichiometry="1" constant="true"/></listOfProducts>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply><times/><ci>cell</ci><ci>k_on</ci><ci>ligand</ci><ci>R</ci></apply>
          </math>
        </kineticLaw>
      </reaction>
      <reaction id="recovery" reversible="false">
        <listOfReactants><speciesReference species="Rp" stoichiometry="1" constant="true"/></listOfReactants>
        <listOfProducts><speciesReference species="R" stoichiometry="1" constant="true"/></listOfProducts>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply><times/><ci>cell</ci><ci>k_off</ci><ci>Rp</ci></apply>
          </math>
        </kineticLaw>
      </reaction>
    </listOfReactions>
  </model>
</sbml>
