// Calls the API. A token is kept for this tab alone.

export async function call(name, args = {}) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.token) headers.Authorization = `Bearer ${sessionStorage.token}`;
  const request = { method: "POST", headers, body: JSON.stringify(args) };
  let response, answer;
  try {
    response = await fetch(`v1/${name}`, { ...request, signal: AbortSignal.timeout(45_000) });
    answer = await response.json();
  } catch {
    throw new Error("The API does not answer.");
  }
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  if (!response.ok) throw Object.assign(new Error(answer.error.message), answer.error);
  return answer;
}
