"""Small public data sets. `credit` says where each comes from."""

import pandas as pd

from flexlogit.tables.files import example_path

_CREDITS = {
    "betablocker": (
        "Deaths in a 22-centre trial of beta-blockers after myocardial infarction. Yusuf, Peto, "
        "Lewis, Collins and Sleight (1985); Aitkin (1999); McLachlan and Peel (2000). As "
        "distributed in the R package flexmix, GPL (>= 2)."
    ),
    "credit": (
        "Whether 4,454 consumer loans went bad, with the applicants' details, some of them "
        "missing. Lluís Belanche, Universitat Politècnica de Catalunya. As distributed in the R "
        "package modeldata (credit_data), MIT."
    ),
    "down": (
        "Cases of Down syndrome and births in 30 maternal age groups. Geyer (1991); Davison and "
        "Hinkley (1997). As distributed in the R package segmented, GPL."
    ),
    "heating": (
        "Weekly gas use (1,000 cubic feet) and outside temperature (°C) of a house in England, "
        "before and after its walls were insulated. Derek Whiteside, UK Building Research Station; "
        "Hand, Daly, McConway, Lunn and Ostrowski (1993). As distributed in the R package MASS "
        "(whiteside), GPL-2 or GPL-3."
    ),
    "infertility": (
        "Secondary infertility and earlier abortions in 83 matched sets. Trichopoulos and others "
        "(1976). As distributed with R (infert), GPL-2 or GPL-3."
    ),
    "liver": (
        "Days to death of 418 Mayo Clinic patients with primary biliary cholangitis; a transplant "
        "counts as censoring. Therneau and Grambsch (2000). As distributed in the R package "
        "survival (pbc), LGPL (>= 2)."
    ),
    "nhanes": (
        "Diabetes, self-reported depression and hours of sleep in 11,378 "
        "examined adults of NHANES 2009-2012, with the survey's design. weight "
        "is half the examination weight. US National Center for Health Statistics; assembled by "
        "Randall Pruim. As distributed in the R package NHANES, GPL (>= 2)."
    ),
    "nile": (
        "Annual flow of the Nile at Aswan, 1871-1970. Cobb (1978); Durbin and Koopman (2001). As "
        "distributed with R, GPL-2 or GPL-3."
    ),
    "toenail": (
        "Separation of the nail at up to 7 visits of 294 patients, in a trial of terbinafine "
        "against itraconazole. De Backer, De Vroey, Lesaffre, Scheys and De Keyser (1998). As "
        "distributed in the R package lme4, GPL (>= 2)."
    ),
    "wesdr": (
        "Progression of diabetic retinopathy in Wisconsin. Klein, Klein, Moss, Davis and DeMets "
        "(1988, 1989); Wang (1997). As distributed in the R package gss, GPL (>= 2)."
    ),
}


def names() -> list[str]:
    return list(_CREDITS)


def load(name: str) -> pd.DataFrame:
    """One of `names`."""
    return pd.read_csv(example_path(name))


def credit(name: str) -> str:
    """What the data are, who collected them, and under what terms they were obtained."""
    return _CREDITS[example_path(name).stem]
