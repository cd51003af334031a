"""Models as their fields write them, in NumPy and SciPy, and ready ones. Each has x and truth."""

import numpy as np
from scipy import integrate, interpolate, linalg, ndimage, signal, special, stats

from jaxlsq import models

CORPUS = {}


def model(field, x, *truth):
    def add(function):
        CORPUS[f"{field}: {function.__name__}"] = function, x, np.array(truth, float)
        return function

    return add


def span(first, last):
    return np.linspace(first, last, 60)


T, FREQUENCIES, COUNTS = span(0.1, 10), np.logspace(-1, 4, 60), np.arange(30.0)
ENERGY = span(-5, 5)
GRID = np.linspace(-8, 12, 81)
RESPONSE = np.exp(-0.5 * ((T - 1) / 0.25) ** 2)
TEMPLATE = np.exp(-(GRID**2) / 2) + 0.4 / (1 + (GRID - 2) ** 2)


@model("optics", span(0.01, 6), 3, 1.4)
def airy_disc(r, peak, k):
    return peak * (2 * special.j1(k * r) / (k * r)) ** 2


@model("optics", span(0, 8), 2, 1.3)
def bessel_beam(r, peak, k):
    return peak * special.j0(k * r) ** 2


@model("optics", span(-3, 3), 2, 0.8, 2.5)
def double_slit(x, peak, width, spacing):
    return peak * np.sinc(width * x) ** 2 * np.cos(spacing * x) ** 2


@model("optics", span(0.4, 1.6), 1.04, 0.006, 0.23)
def sellmeier(wavelength, b1, c1, b2):
    square = wavelength**2
    return np.sqrt(1 + b1 * square / (square - c1) + b2 * square / (square - 0.1))


@model("optics", span(0.5, 4), 3, 0.2)
def drude_reflectance(w, plasma, damping):
    n = np.sqrt(1 - plasma**2 / (w**2 + 1j * damping * w))
    return np.abs((n - 1) / (n + 1)) ** 2


@model("optics", span(400, 800), 1.9, 120)
def thin_film(wavelength, n, thickness):
    phase = np.exp(-4j * np.pi * n * thickness / wavelength)
    top, bottom = (1 - n) / (1 + n), (n - 1.5) / (n + 1.5)
    return abs((top + bottom * phase) / (1 + top * bottom * phase)) ** 2


@model("optics", span(-3, 3), 2, 0.3, 1.1)
def knife_edge(x, power, centre, waist):
    return power / 2 * special.erfc(np.sqrt(2) * (x - centre) / waist)


@model("scattering", span(0.01, 0.3), 5, 30)
def sphere(q, scale, radius):
    u = q * radius
    return np.log(scale * (3 * (np.sin(u) - u * np.cos(u)) / u**3) ** 2 + 0.01)


@model("scattering", span(0.01, 0.3), 5, 20, 60)
def cylinder(q, scale, radius, length):
    angle = np.linspace(0.02, np.pi / 2, 40)
    across, along = np.outer(q, radius * np.sin(angle)), np.outer(q, length * np.cos(angle) / 2)
    amplitude = 2 * special.j1(across) / across * np.sin(along) / along
    return scale * integrate.trapezoid(amplitude**2 * np.sin(angle), angle, axis=1)


@model("scattering", span(0.01, 0.3), 5, 25)
def debye_coil(q, scale, radius):
    u = (q * radius) ** 2
    return 2 * scale * (np.expm1(-u) + u) / u**2


@model("spectroscopy", ENERGY, 4, 0.3, 0.6, 0.4)
def voigt(x, area, centre, sigma, gamma):
    return area * special.voigt_profile(x - centre, sigma, gamma)


@model("spectroscopy", ENERGY, 2, 1.5, 0.4, 0.9)
def fano(x, height, q, centre, width):
    reduced = (x - centre) / width
    return height * (q + reduced) ** 2 / (1 + reduced**2)


@model("spectroscopy", ENERGY, 3, 0.15, 0.6)
def doniach_sunjic(x, height, alpha, gamma):
    angle = np.pi * alpha / 2 + (1 - alpha) * np.arctan(x / gamma)
    return height * np.cos(angle) / (x**2 + gamma**2) ** ((1 - alpha) / 2)


@model("spectroscopy", ENERGY, 3, -1.2, 2, 1.5)
def two_peaks(x, a1, c1, a2, c2):
    return np.sum([a / (1 + (x - c) ** 2) for a, c in [(a1, c1), (a2, c2)]], axis=0)


@model("spectroscopy", ENERGY, 2, 0.3, 0.5)
def fermi_edge(energy, height, level, temperature):
    sharp = height * special.expit((level - energy) / temperature)
    return ndimage.gaussian_filter1d(sharp, 2.0, mode="nearest")


@model("spectroscopy", ENERGY, 3, 0.2, 2.3)
def instrument_width(x, height, centre, pixels):
    return ndimage.gaussian_filter1d(height / (1 + 9 * (x - centre) ** 2), pixels)


SPECTRUM = interpolate.CubicSpline(GRID, TEMPLATE)
REFERENCE = interpolate.interp1d(GRID, TEMPLATE, kind="cubic", fill_value="extrapolate")
CALIBRATION = interpolate.interp1d(GRID, TEMPLATE, bounds_error=False, fill_value=0)
LIGHT_CURVE = interpolate.UnivariateSpline(GRID, TEMPLATE, s=1e-4)
INPUT = interpolate.PchipInterpolator(GRID, TEMPLATE)


@model("spectroscopy", ENERGY, 2, 0.37)
def shifted_reference(x, scale, shift):
    return scale * REFERENCE(x - shift)


@model("astronomy", ENERGY + 6, 2, 0.07)
def redshift(wavelength, scale, z):
    return scale * SPECTRUM(wavelength / (1 + z) - 5)


@model("astronomy", ENERGY, 2, 0.4, 1.2)
def supernova(t, peak, t0, stretch):
    return peak * LIGHT_CURVE((t - t0) / stretch)


@model("astronomy", T, 3, 2.5, 1.8)
def sersic(r, brightness, radius, n):
    return np.log(brightness) - (2 * n - 1 / 3) * ((r / radius) ** (1 / n) - 1)


@model("astronomy", T, 3, 2.5, 1.8)
def curve_of_growth(r, total, radius, n):
    return total * special.gammainc(2 * n, (2 * n - 1 / 3) * (r / radius) ** (1 / n))


@model("astronomy", T, 3, 1.7)
def freeman_disc(r, v0, scale):
    y = r / (2 * scale)
    return v0 * y * np.sqrt(special.i0(y) * special.k0(y) - special.i1(y) * special.k1(y))


@model("astronomy", span(0.3, 3), 2, 5.8)
def planck(wavelength, scale, kilokelvin):
    return scale / wavelength**5 / np.expm1(14.388 / (wavelength * kilokelvin))


@model("astronomy", T, 3, 4.1, 0.3)
def radial_velocity(t, k, period, e):
    anomaly = mean = 2 * np.pi * t / period
    for _ in range(4):
        anomaly = anomaly - (anomaly - e * np.sin(anomaly) - mean) / (1 - e * np.cos(anomaly))
    return k * ((np.cos(anomaly) - e) / (1 - e * np.cos(anomaly)) + e)


@model("astronomy", span(0.02, 1.5), 70, 0.3)
def hubble_diagram(z, h0, matter):
    grid = np.linspace(0, 1.6, 100)
    rate = np.sqrt(matter * (1 + grid) ** 3 + 1 - matter)
    distance = np.interp(z, grid, integrate.cumulative_trapezoid(1 / rate, grid, initial=0))
    return 5 * np.log10((1 + z) * distance * 299792.458 / h0) - 15


@model("hydrology", np.logspace(-1, 3, 60), 1.5, 0.2)
def theis(t, transmissivity, storage):
    return 10 / (4 * np.pi * transmissivity) * special.exp1(25 * storage / (4 * transmissivity * t))


@model("hydrology", T, 2, 3)
def de_glee(r, scale, leakage):
    return scale * special.k0(r / leakage)


@model("hydrology", T, 1.2, 0.4)
def ogata_banks(t, v, d):
    root = 2 * np.sqrt(d * t)
    late = np.exp(v * 4 / d) * special.erfc((4 + v * t) / root)
    return (special.erfc((4 - v * t) / root) + late) / 2


@model("hydrology", np.logspace(-1, 3, 60), 0.4, 0.05, 1.8)
def van_genuchten(h, saturated, alpha, n):
    return 0.05 + (saturated - 0.05) / (1 + (alpha * h) ** n) ** (1 - 1 / n)


@model("hydrology", T, 0.8, 2)
def green_ampt(t, conductivity, suction):
    return -suction * (1 + special.lambertw(-np.exp(-1 - conductivity * t / suction), -1).real)


@model("hydrology", T, 2.5, 0.8)
def nash_cascade(t, n, k):
    return np.convolve(RESPONSE, stats.gamma.pdf(t, n, scale=k))[: len(t)]


@model("electronics", span(0, 0.7), 1.3, 0.5)
def diode(v, ideality, resistance):
    vt = 0.02585 * ideality
    return vt / resistance * special.lambertw(1e-7 * resistance / vt * np.exp(v / vt)).real


@model("electronics", FREQUENCIES, 1, 5, 0.002, 0.85)
def randles(f, series, transfer, q, alpha):
    return series + 1 / (1 / transfer + q * (2j * np.pi * f) ** alpha)


@model("electronics", FREQUENCIES, 4, 0.3)
def finite_warburg(f, resistance, tau):
    root = np.sqrt(2j * np.pi * f * tau)
    return resistance * np.tanh(root) / root


@model("electronics", FREQUENCIES, 4, 0.01, 0.8, 0.6)
def havriliak_negami(f, strength, tau, alpha, beta):
    return 2 + strength / (1 + (2j * np.pi * f * tau) ** alpha) ** beta


@model("electronics", span(0.2, 3), 1.2, 0.5, 0.15)
def coupled_resonators(w, k, coupling, damping):
    stiffness = np.array([[k + coupling, -coupling], [-coupling, 2 + coupling]])
    dynamic = stiffness + (1j * damping * w - w**2)[:, None, None] * np.eye(2)
    return np.linalg.inv(dynamic)[:, 0, 0]


@model("control", T, 2, 0.8)
def first_order_plant(t, gain, pole):
    return signal.lfilter([0, gain * (1 - pole)], [1, -pole], np.sign(np.sin(t)))


@model("enzymes", T, 1.5, 3)
def progress_curve(t, vmax, km):
    return km * np.real(special.lambertw(8 / km * np.exp((8 - vmax * t) / km)))


@model("enzymes", T, 5, 1.2, 6)
def substrate_inhibition(s, vmax, km, ki):
    return vmax * s / (km + s + s**2 / ki)


@model("enzymes", T, 2, 0.7)
def steady_state(s, k2, k3):
    """The occupancies of a cycle of three states."""
    fixed = np.array([[0, 1, k3], [0, -1 - k2, 0], [1, 1, 1]])
    binding = np.array([[-1, 0, 0], [1, 0, 0], [0, 0, 0]])
    return k2 * np.linalg.solve(fixed + s[:, None, None] * binding, [0, 0, 1])[:, 1]


@model("kinetics", T, 1.2, 0.4)
def consecutive_reactions(t, k1, k2):
    rates = np.array([[-k1, 0, 0], [k1, -k2, 0], [0, k2, 0]])
    return (linalg.expm(rates * t[:, None, None]) @ [1, 0, 0])[:, 1]


@model("kinetics", T, 0.3, 2.4)
def avrami(t, k, n):
    return 1 - np.exp(-((k * t) ** n))


@model("kinetics", T, 2, 1.5)
def fluorescence_lifetime(t, amplitude, tau):
    return signal.fftconvolve(RESPONSE, amplitude * np.exp(-t / tau))[: len(t)]


@model("kinetics", T, 2, 1.5)
def soumpasis_frap(t, plateau, tau):
    return plateau * (special.i0e(2 * tau / t) + special.i1e(2 * tau / t))


@model("pharmacology", T, 0.5, 0.8, 0.3)
def two_compartments(t, k10, k12, k21):
    rates = np.array([[-k10 - k12, k21], [k12, -k21]])
    return 10 * linalg.expm(t[:, None, None] * rates)[:, 0, 0]


@model("pharmacology", T, 1.5, 0.3, 2)
def oral_dose(t, ka, ke, volume):
    return 10 * ka / (volume * (ka - ke)) * (np.exp(-ke * t) - np.exp(-ka * t))


@model("pharmacology", T, 3.4, 1.6)
def transit_compartments(t, n, rate):
    return special.gammaincc(n + 1, rate * t)


@model("pharmacology", FREQUENCIES, 0.5, 4, 30, 1.3)
def hill(dose, bottom, top, ec50, slope):
    return bottom + (top - bottom) / (1 + (ec50 / dose) ** slope)


@model("imaging", T, 0.6, 0.9, 2.1)
def tofts(t, ktrans, kep, delay):
    plasma = INPUT(t - delay)
    return ktrans * np.convolve(plasma, np.exp(-kep * t))[: len(t)] * (t[1] - t[0])


@model("imaging", span(0, 30), 3, 6, 0.35)
def haemodynamic_response(t, gain, peak, undershoot):
    return gain * (stats.gamma.pdf(t, peak) - undershoot * stats.gamma.pdf(t, 16))


@model("imaging", ENERGY, 2, 0.33)
def edge_spread(x, gain, offset):
    return gain * CALIBRATION(x + offset)


@model("chromatography", T, 4, 1.5, 3, 0.5)
def tailing_peak(t, area, tail, centre, width):
    return area * stats.exponnorm.pdf(t, tail, centre, width)


@model("particles", T, 4, 3, 0.7)
def energy_loss(x, count, mode, width):
    return count * stats.moyal.pdf(x, mode, width)


@model("particles", ENERGY, 3, 0.3, 0.9, 1.2)
def crystal_ball(x, height, mean, sigma, alpha):
    z, n = (x - mean) / sigma, 3
    base = np.maximum(n / alpha - alpha - z, 1e-9)
    tail = (n / alpha / base) ** n * np.exp(-(alpha**2) / 2)
    return height * np.where(z > -alpha, np.exp(-(z**2) / 2), tail)


@model("particles", COUNTS, 20, 7.5)
def photon_counts(k, total, mean):
    return total * stats.poisson.pmf(k, mean)


@model("particles", span(0, 10), 0.2, 1.7)
def muon_precession(t, rate, field):
    return np.exp(-rate * t) * (1 / 3 + 2 / 3 * special.j0(field * t))


@model("aerosols", T, 5, 0.5, 2.5)
def size_distribution(d, total, spread, median):
    return total * stats.lognorm.pdf(d, spread, scale=median)


@model("reliability", T, 1.8, 4)
def weibull_failures(t, shape, life):
    return stats.weibull_min.cdf(t, shape, scale=life)


@model("climate", T, 4, 1.3)
def flood_levels(x, location, scale):
    return stats.gumbel_r.sf(x, location, scale)


@model("psychophysics", ENERGY, 0.4, 1.3, 0.05)
def psychometric(x, threshold, spread, lapse):
    return 0.5 + (0.5 - lapse) * stats.norm(threshold, spread).cdf(x)


@model("neuroscience", span(-np.pi, np.pi), 8, 2.2, 0.5)
def tuning_curve(angle, gain, kappa, preferred):
    return gain * stats.vonmises.pdf(angle, kappa, loc=preferred)


@model("finance", ENERGY, 3.5, 0.2, 0.9)
def heavy_tails(x, df, centre, scale):
    return stats.t.logpdf(x, df, centre, scale)


NORMAL = stats.norm(0, 1)


@model("finance", span(70, 130), 0.25, 0.03)
def black_scholes(strike, volatility, rate):
    d1 = (np.log(100 / strike) + rate + volatility**2 / 2) / volatility
    return 100 * NORMAL.cdf(d1) - strike * np.exp(-rate) * NORMAL.cdf(d1 - volatility)


@model("ecology", COUNTS, 3.5, 0.3)
def abundances(k, size, p):
    return stats.nbinom.pmf(k, size, p)


@model("ecology", span(0, 1), 2.5, 4)
def cover_fractions(x, a, b):
    return stats.beta.pdf(x, a, b)


@model("epidemics", np.arange(60.0), 0.5, 0.15)
def sir_by_days(t, beta, gamma):
    s, i, infected = 0.99, 0.01, []
    for _ in t:
        s, i = s - beta * s * i, i + beta * s * i - gamma * i
        infected.append(i)
    return np.array(infected)


@model("mechanics", span(0, 3), 1.2, 0.5)
def characteristic_curve(w, k, coupling):
    stiffness = np.diag([1.0, 2, 3, 4]) * k - coupling * (np.eye(4, k=1) + np.eye(4, k=-1))
    return np.linalg.det(stiffness - w[:, None, None] * np.eye(4))


@model("mechanics", span(1.05, 3), 0.6, 2.4)
def ogden(stretch, mu, alpha):
    return mu * (stretch ** (alpha - 1) - stretch ** (-alpha / 2 - 1))


@model("magnetism", span(0.1, 8), 3, 0.9)
def brillouin(field, saturation, ratio):
    j, x = 2.5, ratio * field
    a, b = (2 * j + 1) / (2 * j), 1 / (2 * j)
    return saturation * (a / np.tanh(a * x) - b / np.tanh(b * x))


model("ready", ENERGY, 3, 0.4, 0.8, 0.4)(models.pseudo_voigt)
model("ready", ENERGY, 3, -0.6, 1.5, 3)(models.skewed_gaussian)
model("ready", ENERGY, 3, -1.5, 0.5, 1.4)(models.exponential_gaussian)
model("ready", ENERGY, 3, 0.4, 0.6, -0.2)(models.doniach_sunjic)
model("ready", ENERGY, 3, 0.4, 0.6, -0.4)(models.fano)
model("ready", ENERGY, 3, 0.4, 0.8)(models.step)
model("ready", ENERGY, 3, 0.4, 0.8)(models.arctan_step)
model("ready", ENERGY, 3, 0.4, 4, 0.3, 0.7)(models.rectangle)
model("ready", T - T[0], 3, 0.6, 0.7)(models.stretched_exponential)
model("ready", T, 1, 3, 2, 2.5, 4)(models.spline([1, 2, 5, 7, 9]))
model("ready", np.mgrid[:8.0, :8].reshape(2, -1), 3, 3, 4, 1, 2, 0.5)(models.rotated_gaussian2d)
model("ready", T, 3, 1.6, 2, 0.3, 0.07)(models.biexponential.convolved(RESPONSE, shift=True))
model("ready", T, 3, 5, 0.4)(models.lorentzian.convolved(RESPONSE))
model("ready", T, 3, 5, 0.4)(models.gaussian.convolved((T[:12], RESPONSE[:12])))
