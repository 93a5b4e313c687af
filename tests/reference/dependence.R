# Writes dependence.json, and the data that it needs. Run it in this folder.
suppressMessages({ library(lme4); library(survey); library(jsonlite) })
options(survey.lonely.psu = "adjust")
examples <- "../../src/flexlogit/datasets/"
saved <- function(d, name) { write.csv(d, paste0("data/", name, ".csv"), row.names = FALSE); d }
case <- function(data, formula, options, fit, ...) list(
  data = data, formula = formula, options = options,
  estimate = I(unname(if (inherits(fit, "merMod")) fixef(fit) else coef(fit))),
  std_error = I(unname(sqrt(diag(as.matrix(vcov(fit)))))), ...)

mixed <- function(name, d, formula, family, nAGQ = 1, ours = formula, ...) {
  fit <- if (family == "gaussian") lmer(formula, d) else
    glmer(formula, d, family, nAGQ = nAGQ, control = glmerControl("bobyqa"))
  sds <- as.data.frame(VarCorr(fit))
  case(name, ours, list(family = family, ...), fit, sd = I(sort(sds$sdcor[is.na(sds$var2)])))
}
toenail <- read.csv(paste0(examples, "toenail.csv"))
sleep <- saved(sleepstudy, "sleepstudy")
ticks <- saved(grouseticks[c("TICKS", "YEAR", "cHEIGHT", "LOCATION", "BROOD")], "grouseticks")
verbal <- with(VerbAgg, data.frame(y = 1 * (r2 == "Y"), Anger, situ, id, item = as.integer(item)))
verbal <- saved(verbal[as.integer(verbal$id) <= 120, ], "verbagg")
random <- list(
  mixed("example:toenail", toenail, "severe ~ terbinafine * month + (1 | patient)", "binomial", 25),
  mixed("herds", saved(cbpp, "herds"), "cbind(incidence, size - incidence) ~ period + (1 | herd)",
        "binomial", 25, "incidence ~ C(period) + (1 | herd)", trials = "size"),
  mixed("grouseticks", ticks, "TICKS ~ YEAR + cHEIGHT + (1 | BROOD)", "poisson", 25,
        "TICKS ~ C(YEAR) + cHEIGHT + (1 | BROOD)", dispersion = 1),
  mixed("grouseticks", ticks, "TICKS ~ YEAR + cHEIGHT + (1 | LOCATION/BROOD)", "poisson", 1,
        "TICKS ~ C(YEAR) + cHEIGHT + (1 | LOCATION/BROOD)", dispersion = 1),
  mixed("verbagg", verbal, "y ~ Anger + situ + (1 | id) + (1 | item)", "binomial"),
  mixed("sleepstudy", sleep, "Reaction ~ Days + (Days | Subject)", "gaussian"),
  mixed("sleepstudy", sleep, "Reaction ~ Days + (Days || Subject)", "gaussian"),
  mixed("penicillin", saved(Penicillin, "penicillin"), "diameter ~ 1 + (1 | plate) + (1 | sample)", "gaussian"),
  mixed("pastes", saved(Pastes, "pastes"), "strength ~ 1 + (1 | batch/cask)", "gaussian"))

nhanes <- read.csv(paste0(examples, "nhanes.csv"))
data(api)
kept <- c("api00", "ell", "meals", "stype", "dnum", "pw", "fpc")
schools <- saved(apistrat[kept], "apistrat")
districts <- saved(apiclus1[kept], "apiclus1")
national <- svydesign(~psu, strata = ~stratum, weights = ~weight, nest = TRUE, data = nhanes)
named <- list(weights = "weight", strata = "stratum", psu = "psu")
lonely <- nhanes[!(nhanes$stratum == 75 & nhanes$psu > 1), ]
survey <- function(name, formula, design, family, options)
  case(name, formula, c(options, family = sub("quasi", "", family$family), link = family$link),
       do.call(svyglm, list(as.formula(formula), design, family = family, epsilon = 1e-12)))
surveys <- list(
  survey("example:nhanes", "diabetes ~ bmi + age + sex + race + poverty", national, quasibinomial(), named),
  survey("example:nhanes", "diabetes ~ bmi + age", national, quasibinomial("probit"), named),
  survey("example:nhanes", "diabetes ~ bmi + sex", subset(national, age >= 78 & race == "Mexican"),
         quasipoisson(), c(named, subset = "age >= 78 & race == 'Mexican'")),
  survey("example:nhanes", "bmi ~ age + sex", svydesign(~1, weights = ~weight, data = na.omit(nhanes[c("bmi", "age", "sex", "weight")])),
         gaussian(), named[1]),
  survey("apistrat", "api00 ~ ell + meals", svydesign(~1, strata = ~stype, weights = ~pw, fpc = ~fpc, data = schools),
         gaussian(), list(weights = "pw", strata = "stype", fpc = "fpc")),
  survey("apiclus1", "api00 ~ ell + meals", svydesign(~dnum, weights = ~pw, fpc = ~fpc, data = districts),
         gaussian(), list(weights = "pw", psu = "dnum", fpc = "fpc")))
single <- survey("example:nhanes", "diabetes ~ bmi + age", svydesign(~psu, strata = ~stratum, weights = ~weight, nest = TRUE, data = lonely),
                 quasibinomial(), named)

# Replicates, with each PSU's multipliers of the weight.
pairs <- nhanes[nhanes$psu < 3 & nhanes$stratum < 83, ]
replicated <- function(type, options, d = pairs, ...) {
  set.seed(1)
  design <- as.svrepdesign(svydesign(~psu, strata = ~stratum, weights = ~weight, nest = TRUE, data = d), type, mse = TRUE, ...)
  first <- !duplicated(d[c("stratum", "psu")])
  c(survey("example:nhanes", "diabetes ~ bmi + age", design, quasibinomial(), options),
    list(units = unname(as.matrix(d[first, c("stratum", "psu")])),
         multipliers = round(unname(as.matrix(weights(design, "replication"))[first, ]), 8)))
}
replicates <- list(
  replicated("JKn", list(replicate_type = "jackknife"), nhanes[nhanes$stratum %in% 84:91, ]),
  replicated("BRR", list(replicate_type = "brr")),
  replicated("Fay", list(fay = 0.3), fay.rho = 0.3),
  replicated("subbootstrap", list(replicate_type = "bootstrap"), replicates = 30))
write_json(list(random = random, surveys = surveys, single = single, replicates = replicates),
           "dependence.json", auto_unbox = TRUE, digits = 10)
