# Writes reporting.json, and the imputations that it needs. Run it in this folder.
suppressMessages({ library(marginaleffects); library(survey); library(rms); library(mice); library(jsonlite) })
nhanes <- read.csv("../../src/flexlogit/datasets/nhanes.csv", stringsAsFactors = TRUE)
quine <- read.csv("data/quine.csv", stringsAsFactors = TRUE)
pima <- read.csv("data/pima.csv")
rows <- function(x) list(estimate = I(x$estimate), ci_low = I(x$conf.low), ci_high = I(x$conf.high))

fit <- glm(diabetes ~ bmi * sex + age + I(age^2) + race, binomial, nhanes, epsilon = 1e-14)
used <- na.omit(nhanes[c("diabetes", "bmi", "sex", "age", "race", "weight", "stratum", "psu")])
averaged <- function(model, ...) rows(avg_comparisons(model, ..., newdata = used, numderiv = "richardson"))
effects <- list(
  race = averaged(fit, variables = "race"),
  age = averaged(fit, variables = list(age = 1)),
  iqr = averaged(fit, variables = list(age = "iqr")),
  sd = averaged(fit, variables = list(bmi = "sd")),
  ratio = averaged(fit, variables = "sex", comparison = "lnratioavg", transform = exp),
  odds_ratio = averaged(fit, variables = list(bmi = c(25, 30)), comparison = "lnoravg", transform = exp),
  by = averaged(fit, variables = list(bmi = 5), by = "sex"))
type2 <- car::Anova(fit, test.statistic = "Wald")
smaller <- glm(diabetes ~ bmi + sex + age + I(age^2), binomial, nhanes, epsilon = 1e-14)
ratio <- anova(smaller, fit, test = "LRT")
f <- anova(lm(days ~ ethnicity + sex, quine), lm(days ~ ethnicity + sex + age + learner, quine))

design <- svydesign(~psu, strata = ~stratum, weights = ~weight, data = nhanes, nest = TRUE)
weighted <- svyglm(diabetes ~ bmi + age + sex + race, design, family = quasibinomial)
race <- regTermTest(weighted, ~race, df = degf(design))
crossed <- svyglm(diabetes ~ bmi * race + age + sex, design, family = quasibinomial)
survey <- list(race = c(race$Ftest, race$p), effect = averaged(weighted, variables = "sex", wts = "weight"),
               interaction = c(regTermTest(crossed, ~bmi:race, df = degf(design))$p))

trained <- lrm(diabetes ~ glu + bmi + age, pima[1:200, ])
checked <- val.prob(predict(trained, pima[-(1:200), ], type = "fitted"), pima$diabetes[-(1:200)], pl = FALSE)
doses <- MASS::dose.p(glm(dead ~ log_dose, binomial, read.csv("data/trypanosome.csv")), p = 0.5)

set.seed(1)
part <- nhanes[seq(1, nrow(nhanes), 30), c("depressed", "bmi", "sex", "race", "poverty")]
imputed <- mice(part, m = 5, printFlag = FALSE)
write.csv(complete(imputed, "long")[c(".imp", names(part))], "data/imputed.csv", row.names = FALSE)
full <- with(imputed, lm(bmi ~ poverty + sex + race))
pooled <- summary(pool(full))
d1 <- D1(full, with(imputed, lm(bmi ~ poverty + sex)))$result

write_json(list(
  effects = effects, type2 = setNames(as.list(type2$Chisq), rownames(type2)),
  ratio = c(ratio$Deviance[2], ratio$`Pr(>Chi)`[2]), f = c(f$F[2], f$`Pr(>F)`[2]), survey = survey,
  validated = as.list(checked[c("C (ROC)", "Brier", "Slope")]), dose = c(doses, attr(doses, "SE")),
  pooled = as.list(pooled[c("estimate", "std.error", "p.value")]), d1 = c(d1[1], d1[4])
), "reporting.json", digits = 10, auto_unbox = TRUE, pretty = TRUE)
